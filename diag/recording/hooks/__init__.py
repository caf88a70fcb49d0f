"""Ways into a running program that leave it as it was, and the private parts of torch that they need."""

"""What each operator computes and moves, and how that compares with the device's peaks."""

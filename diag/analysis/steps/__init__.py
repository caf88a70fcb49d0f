"""Finding the steps and their kinds, and taking the profiler's cost out of them."""

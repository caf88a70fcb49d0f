"""Measures the user's own loop, from inside their process."""

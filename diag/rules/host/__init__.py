"""The causes behind host time."""

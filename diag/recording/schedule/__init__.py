"""The one sequence of passes. It is told only that a step ended, by a worker or by the user's own loop."""

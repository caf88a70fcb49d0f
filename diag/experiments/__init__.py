"""Sweeps and trials of fixes: many runs, and a decision."""

"""Findings about a job of several processes."""

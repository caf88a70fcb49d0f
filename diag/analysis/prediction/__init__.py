"""Replaying a step with one thing changed."""

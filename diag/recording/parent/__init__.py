"""Starts and schedules workers, scripts and nsys."""

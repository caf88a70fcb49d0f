"""Findings about why the device is idle."""

"""Intervals, one device's view of a trace, and the part that each instant belongs to."""

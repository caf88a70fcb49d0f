"""Findings about the kernels themselves."""

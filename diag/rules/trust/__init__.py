"""Findings about how far the other figures can be trusted."""

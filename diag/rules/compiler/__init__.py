"""Findings about Dynamo and Thunder."""

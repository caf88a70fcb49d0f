"""Findings about CUDA graphs: observed in torch's manager, predicted without a GPU, or read from a trace."""

"""A simulated GPU, under which torch's CUDA build runs on a CPU. docs/simulator.md says what it can and cannot show."""

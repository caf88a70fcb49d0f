"""Writers for other tools: CSV, Perfetto and TensorBoard."""

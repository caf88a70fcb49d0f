"""The accelerator, the profiler and containers of tensors, through torch's public interface."""

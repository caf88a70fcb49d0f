"""Measurements that take no watching: of the accelerator, the process, memory and tensors."""

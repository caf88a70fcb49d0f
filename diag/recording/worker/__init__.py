"""The process that takes one backend through its stages: load, warm up, time, trace."""

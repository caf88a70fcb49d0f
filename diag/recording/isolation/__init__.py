"""Runs a process with a private view of the file system, in which nothing that it writes reaches the real files."""

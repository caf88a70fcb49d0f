"""The only folder that `diag run` puts on the script's PYTHONPATH."""

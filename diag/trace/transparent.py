"""Apart from the other names, because every process of a job imports it as it starts."""

# `warnings` skips the frames of a file with such a name, so a warning's stacklevel still reaches the user's line.
TRANSPARENT_FILE = "<diag, skipped like importlib._bootstrap>"

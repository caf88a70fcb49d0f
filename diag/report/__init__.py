"""Reports. outline.py says what they hold, and terminal.py, markdown.py and page.py each draw that. None computes."""

"""One file for each finding, with its test, thresholds, explanation and fix. See docs/development.md."""

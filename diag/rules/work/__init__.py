"""Where the time goes, whatever the reason."""

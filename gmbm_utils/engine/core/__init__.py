"""What everything else stands on: errors, files, settings and the one data shape."""

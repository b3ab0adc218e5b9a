"""`discover`: propose shortcuts, for a person to judge."""

"""A user's own classifier: running it, its last layer, and what its outputs mean."""

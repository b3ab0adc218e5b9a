"""From a specification to a finished run on disk."""

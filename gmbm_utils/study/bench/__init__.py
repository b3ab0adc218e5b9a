"""`gmbm bench`: our speed beside the alternatives, measured in one run."""

"""What every method stands on: its base class, the registry, run specifications and heads."""

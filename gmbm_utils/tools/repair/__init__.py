"""`repair`: make a user's own module lean less on its shortcuts."""

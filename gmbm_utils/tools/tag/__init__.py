"""`tag`: label an attribute from a few words."""

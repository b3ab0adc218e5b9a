"""The reproduction: which runs a profile asks for, and what is measured on them."""

"""From users' tables and folders to checked rows, codes and splits."""

"""Users' own tables and images: `fit`, `predict`, `discover` and `audit`."""

"""The one way in: tables, folders and datasets become one `Data`."""

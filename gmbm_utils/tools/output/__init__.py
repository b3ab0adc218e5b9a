"""The files that we write: folders that change whole, web pages, and what is ours to replace."""

"""A file into cells, and cells into a file."""

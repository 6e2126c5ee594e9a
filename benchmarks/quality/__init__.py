"""The quality figures of the docs."""

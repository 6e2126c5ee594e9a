"""Cells, or a file in a standard format, into a tree: guess a `Spec`, read by it, and check the result."""

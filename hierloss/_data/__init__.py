"""Rows and a tree into a `Corpus`: labels matched, repeats grouped, rows split."""

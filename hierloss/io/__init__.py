"""Taxonomy files into a `Hierarchy`."""

from hierloss.io._taxonomy import read_hierarchy

__all__ = ["read_hierarchy"]

"""Large taxonomies, large archives and small runs, each in a process of its own."""

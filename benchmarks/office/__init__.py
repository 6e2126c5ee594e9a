"""The benchmarks of docs/month.md."""

"""Side-by-side benchmarks. Run `python -m bench` on an otherwise idle machine."""

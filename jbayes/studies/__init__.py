"""Sweeps and learning curves, described in TOML files. Each kind of study is a module listed in `kinds`."""

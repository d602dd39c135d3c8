"""Recorded logs: CSV, TSV and NPZ files, read into evenly sampled episodes."""

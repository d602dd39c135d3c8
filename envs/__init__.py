"""The environment catalogue."""

"""The agent catalogue."""

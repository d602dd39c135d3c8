"""Agents that plan against a spec."""

"""Evaluation, the demo and run folders."""

"""Gymnasium and Stable-Baselines3 interfaces."""

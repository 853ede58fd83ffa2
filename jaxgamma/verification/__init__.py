"""Randomised verification that can fail."""

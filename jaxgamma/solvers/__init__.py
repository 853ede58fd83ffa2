"""Solvers. Each is written for one instance, and never raises on values."""

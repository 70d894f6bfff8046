"""Keeps a later install from replacing a protected package."""

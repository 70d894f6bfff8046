"""Adds packages to an image without changing anything that is already in it."""

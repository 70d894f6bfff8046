"""Checks an image: the gate by its files, the doctor by running its kernels."""

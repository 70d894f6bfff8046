"""Turns the build arguments, the locks and the wheelhouse into one folder for each step, and a list for the gate."""

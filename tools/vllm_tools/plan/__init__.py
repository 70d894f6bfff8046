"""Cuts a release's locks into one slice per layer, after putting the wheelhouse's wheels in their entries' place."""

"""Owns the state, the step and the position, and whatever is built from a config."""

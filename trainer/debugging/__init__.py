"""Replays one training step, and finds the module, the line and the examples of a fault."""

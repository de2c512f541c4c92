"""The run directory and the checkpoints in it. See docs/checkpoints.md."""

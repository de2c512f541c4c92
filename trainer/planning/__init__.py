"""Says what fits on a device before anything is allocated. See docs/memory.md."""

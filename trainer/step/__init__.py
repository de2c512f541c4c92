"""The training step and what it is compiled into. Pure: no files, signals or printing."""

"""A module for each `model_type`, whose `read(fields)` gives the model's `Architecture`."""

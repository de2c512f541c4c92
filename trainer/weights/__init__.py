"""Reads starting weights: from the Hub, tensor files or an earlier run."""

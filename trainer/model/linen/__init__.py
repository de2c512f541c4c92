"""The bridge from Linen modules to NNX, which is what the rest of meshfit knows."""

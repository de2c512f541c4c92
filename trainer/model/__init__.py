"""Turns a Flax model into arrays and a pure function of them."""

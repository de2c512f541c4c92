"""Reads traces of the user's code: what it computes, and how its batch may be divided."""

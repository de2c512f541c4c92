"""Answers to "does it agree?" and "who holds what?"."""

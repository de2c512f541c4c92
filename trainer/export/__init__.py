"""Writes a trained model or its predictions out."""

"""Checkpoint reading, and one file for each family of models."""

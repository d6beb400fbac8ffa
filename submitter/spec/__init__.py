"""Reads and validates what users write: pipelines and site profiles."""

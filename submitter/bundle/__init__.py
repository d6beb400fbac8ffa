"""Bundles: scheduler jobs in which the local engine's loop runs many tasks of many nodes."""

"""Runs a run on this machine: one driver process, and a long-lived worker for each task that runs at once."""

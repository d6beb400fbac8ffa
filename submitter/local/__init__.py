"""Runs a graph on this machine: one driver process hands tasks to long-lived workers."""

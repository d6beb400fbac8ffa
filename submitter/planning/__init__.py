"""Turns a pipeline and a profile into a plan. Planning reads files, but runs and writes nothing."""

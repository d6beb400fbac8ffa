"""The Python API: `Pipeline`, `Run`, and starting and cleaning runs."""

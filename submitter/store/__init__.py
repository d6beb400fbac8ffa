"""The run folder: how it is made, read and added to, whatever the engine."""

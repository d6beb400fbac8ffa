"""The built-in stages for graph and click models, and the commands `submit train` and `submit probe`."""

"""Sampling, pulling and training, as stages and as `submit train`, and the network probe."""

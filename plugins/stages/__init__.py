"""Graph sampling, sparse pulling and training, as stages."""

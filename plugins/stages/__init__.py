"""The built-in stages that train a graph neural network: prepare, sample, pull and train."""

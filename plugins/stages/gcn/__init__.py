"""The `gcn` model: node classification with a graph convolutional network, fed from files or by other roles."""

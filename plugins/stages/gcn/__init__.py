"""The `gcn` model: a graph neural network that learns about nodes or links, fed from files or by other roles."""

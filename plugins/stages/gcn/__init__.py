"""Node classification with a graph convolutional network: staged through files, or streamed between roles."""

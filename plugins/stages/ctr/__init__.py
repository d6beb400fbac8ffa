"""Click prediction, with the embeddings in a table."""

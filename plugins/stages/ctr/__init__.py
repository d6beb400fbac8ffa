"""The `ctr` model: click-through rate prediction, with the embeddings held by table servers."""

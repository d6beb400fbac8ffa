"""The GCN in its streamed form: samplers feed workers, which pull rows from table servers."""

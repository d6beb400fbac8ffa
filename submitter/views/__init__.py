"""Read-only views of a run: its graph, timeline, resource usage and HTML report."""

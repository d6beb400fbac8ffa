"""Read-only views of a run: its graph, timeline, resource usage, explanations and HTML report."""

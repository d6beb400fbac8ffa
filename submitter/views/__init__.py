"""Ways of looking at a run: graph, timeline, usage and report. They only read."""

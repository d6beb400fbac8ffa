"""`make bench`: our speed beside the fastest peers. docs/speed.md has the figures and the method."""

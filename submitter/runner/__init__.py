"""The task runner. It imports the standard library only, and little of that, so it starts fast and small."""

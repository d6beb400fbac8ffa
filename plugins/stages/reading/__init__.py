"""Reading a user's graph folder, as people and their programs save it."""

"""Pipeline and profile in, plan out. Planning reads files, but runs and writes nothing."""

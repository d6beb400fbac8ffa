"""Runs tasks on a worker and writes their journal. It imports only the standard library, so it starts fast."""

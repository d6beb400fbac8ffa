"""Carries a run forward on a scheduler, with no head process. Start reading at `advance`."""

"""Carries a run on a scheduler, with no head process.

`review`, `arrange`, `wake` and `sizing` decide, and are pure. `advance` reads, asks the scheduler, and acts,
through `settling`, `submitting`, `holding` and `successors`. `desk` keeps each of those acts safe against a crash.
"""

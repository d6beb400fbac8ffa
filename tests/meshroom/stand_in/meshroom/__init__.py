"""A stand-in for the parts of Meshroom that a submitter meets, traps included.

By default it behaves as the releases do, which `test_stand_in.py` checks wherever they are at hand. With
STAND_IN_NEXT set it has the newer API, as far as that is known from reading.
"""

import os

NEXT = bool(os.environ.get("STAND_IN_NEXT"))


def setupEnvironment():
    """Nothing to set up."""

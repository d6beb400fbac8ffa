import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    """The same examples on every run. FUZZ=N searches afresh, through N times as many."""
    factor = int(os.environ.get("FUZZ", 0))
    return settings(
        max_examples=examples * (factor or 1),
        derandomize=not factor,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def text_of(*pieces, most=10):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)

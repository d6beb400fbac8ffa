import os

from hypothesis import HealthCheck, settings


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

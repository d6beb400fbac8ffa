"""A stage's log is its standard output."""


def log(message: str) -> None:
    # Flushed, so that a killed task's log shows how far it came.
    print(message, flush=True)

"""Names in messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MOST_LISTED = 24


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest right spelling or, failing that, the choices."""
    names = list(known)
    by_lower_case = {name.lower(): name for name in names}
    nearest = get_close_matches(word.lower()[:200], by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not names:
        return "None is defined."
    return f"Choose from: {', '.join(names[:MOST_LISTED])}{', ...' if len(names) > MOST_LISTED else '.'}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

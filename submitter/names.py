"""Names in messages."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

MAX_LISTED = 24
MAX_COMPARED = 200
_LONGEST = 80
_SAFE = re.compile(r"[A-Za-z0-9_-]+")


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest right spelling or, failing that, the choices."""
    from difflib import get_close_matches
    from heapq import nlargest

    names, word = list(known), word.lower()[:_LONGEST]
    by_lower_case = {name.lower()[:_LONGEST]: name for name in names}
    # A full comparison is slow, so among many names only those that start or end most like the word get one.
    likely = nlargest(MAX_COMPARED, by_lower_case, key=lambda name: _shared_ends(word, name))
    if nearest := get_close_matches(word, likely, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not names:
        return "None is defined."
    return f"Choose from: {', '.join(names[:MAX_LISTED])}{', ...' if len(names) > MAX_LISTED else '.'}"


def _shared_ends(one: str, other: str) -> int:
    return sum(sum(takewhile(bool, map(eq, one[::way], other[::way]))) for way in (1, -1))


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def slug(text: str, length: int = 40) -> str:
    """A readable name that is safe for any file system and scheduler. Not unique."""
    return "_".join(_SAFE.findall(text, 0, 4 * length)).lstrip("-")[:length] or "x"

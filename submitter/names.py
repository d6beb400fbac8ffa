"""Turns names into text: spelling suggestions and short lists for messages, and slugs for files and jobs.

The task runner imports this module, so slow imports are made inside the functions.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq

MAX_LISTED = 24
MAX_COMPARED = 200
_MAX_LENGTH = 80
_SAFE_CHARACTERS = re.compile(r"[A-Za-z0-9_-]+")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or lists the choices if none is close."""
    from difflib import get_close_matches
    from heapq import nlargest

    names, word = list(known), word.lower()[:_MAX_LENGTH]
    by_lower_case = {name.lower()[:_MAX_LENGTH]: name for name in names}
    # difflib takes seconds for 200,000 names, so it gets only those that start or end most like the word.
    # rapidfuzz needs no such filter, but is an 11 MB compiled dependency and sometimes picks another name.
    likely = nlargest(MAX_COMPARED, by_lower_case, key=lambda name: _matching_ends(word, name))
    if nearest := get_close_matches(word, likely, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not names:
        return "None is defined."
    return f"Choose from: {', '.join(names[:MAX_LISTED])}{', ...' if len(names) > MAX_LISTED else '.'}"


def _matching_ends(one: str, other: str) -> int:
    """Return the length of the common prefix plus that of the common suffix."""
    return sum(sum(takewhile(bool, map(eq, one[::step], other[::step]))) for step in (1, -1))


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """List the first names and count the rest, as in "a, b and 3 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


@lru_cache(maxsize=256)
def slug(text: str, length: int = 40) -> str:
    """Make a readable name that is safe for any file system and scheduler. It need not be unique."""
    return "_".join(_SAFE_CHARACTERS.findall(text, 0, 4 * length)).lstrip("-")[:length] or "x"

"""Reads the paths in `inputs`, `outputs` and `publish` as a shell would. The runner imports this.

`~`, `$NAME`, `{a,b}` and globs count in the pipeline's text and in parameters. Items and other values are literal.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .program import SHELL_VARIABLE, Template, render

_SPECIAL = frozenset("*?[{$~")
# These are compiled on first use, which keeps the runner's start short.
_BRACES = r"(?<!\$)\{([^{}]*,[^{}]*)\}"
_VALUE = r"\0(\d+)\0"


class PathPattern(NamedTuple):
    name: str
    """The path, if nothing in it is a wildcard."""
    glob: str


def escape(text: str) -> str:
    """Make text literal in a glob."""
    return re.sub(r"[*?\[]", r"[\g<0>]", text) if "*" in text or "?" in text or "[" in text else text


def is_plain(template: Template) -> bool:
    """Whether the template can only name one path, as it stands."""
    return _SPECIAL.isdisjoint("".join([part for part in template if isinstance(part, str)]))


def expand(template: Template, values: Mapping[str, str]) -> list[PathPattern]:
    """Expand `~`, variables and braces, without looking at the disk."""
    literals: list[str] = []

    def hide(value: str) -> str:
        literals.append(value)
        return f"\0{len(literals) - 1}\0"

    def variable(match: re.Match[str]) -> str:
        value = os.environ.get(match[1] or match[2])
        return match[0] if value is None else hide(value)

    patterns = []
    for text in _alternatives("".join(part if isinstance(part, str) else hide(values[part[0]]) for part in template)):
        first, slash, rest = text.partition("/")
        if first.startswith("~") and "\0" not in first:
            text = hide(os.path.expanduser(first)) + slash + rest
        text = SHELL_VARIABLE.sub(variable, text)
        name = re.sub(_VALUE, lambda match: literals[int(match[1])], text)
        patterns.append(PathPattern(name, re.sub(_VALUE, lambda match: escape(literals[int(match[1])]), text)))
    return patterns


def _alternatives(text: str) -> list[str]:
    if not (match := re.search(_BRACES, text)):
        return [text]
    choices = (text[: match.start()] + choice + text[match.end() :] for choice in match[1].split(","))
    return [alternative for choice in choices for alternative in _alternatives(choice)]


def find(template: Template, values: Mapping[str, str], cwd: str) -> dict[str, list[str]]:
    """Return the existing paths for each name that the template stands for. A file of that exact name wins."""
    if _exists(cwd, exact := as_listed(render(template, values))):
        return {exact: [exact]}
    if is_plain(template):
        return {exact: []}
    import glob

    found = {}
    for name, pattern in (map(as_listed, entry) for entry in expand(template, values)):
        found[name] = [name] if _exists(cwd, name) else sorted(glob.glob(pattern, root_dir=cwd, recursive=True))
    return found


def table_file(template: Template, values: Mapping[str, str], folder: str) -> str:
    """The absolute path of a table, with `~` and variables expanded."""
    return os.path.normpath(os.path.join(folder, expand(template, values)[0].name))


def leaves_folder(value: str) -> bool:
    """Whether a value in a path could lead out of the folder that the path starts with."""
    return value.startswith("/") or (".." in value and ".." in value.split("/"))


def _exists(cwd: str, name: str) -> bool:
    return os.path.exists(os.path.join(cwd, name))


def as_listed(name: str) -> str:
    """The name as a listing of its folder gives it, which differs where the locale cannot hold it."""
    return name if name.isascii() else os.fsdecode(to_bytes(name))


def to_bytes(text: str) -> bytes:
    """Encode text for the locale or, where that cannot hold it, as UTF-8."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


class _AnyValue(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return "\1"


def matcher(templates: Iterable[Template], cwd: str) -> re.Pattern[str]:
    """Make an expression for the absolute paths that these templates could name, and for all that is inside those."""
    from fnmatch import translate

    globs = (pattern.glob for template in templates for pattern in expand(template, _AnyValue()))
    paths = {os.path.normpath(os.path.join(escape(cwd), glob.replace("\1", "*"))) for glob in globs if glob[:1] != "\1"}
    return re.compile("|".join(translate(path + inside) for path in paths for inside in ("", "/*")) or "(?!)")

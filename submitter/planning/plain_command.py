"""Finds the shell lines that only start one program. Like make, the runner then spares them the shell."""

from __future__ import annotations

import re

_WORD = r"""(?:[\w@%+=:,./\0-]|'[^']*'|"[^"$`\\]*")+"""
_LINE = re.compile(rf"[ \t]*([\w+,./-]+)((?:[ \t]+{_WORD})*)[ \t\n]*")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
SHELL_WORDS = frozenset(
    """. alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare dirs
    disown do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts hash help
    history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select set
    shift shopt source suspend test then time times trap true type typeset ulimit umask unalias unset until wait
    while""".split()  # noqa: SIM905
)


def plain_words(line: str) -> list[str]:
    """Empty if the shell has more to do than to remove quotes. A NUL, which marks a placeholder, counts as a letter."""
    if not (match := _LINE.fullmatch(line)) or match[1] in SHELL_WORDS:
        return []
    if "'" not in line and '"' not in line:
        return line.split()
    return [match[1], *(_QUOTED.sub(r"\1\2", word) for word in re.findall(_WORD, match[2]))]

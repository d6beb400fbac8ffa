"""Notices when work that belongs together is submitted from shells with different variables.

No value is stored: only 16 bits of a salted hash of each, and nothing at all for a name that suggests a secret.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any

from ..names import some_of
from . import files
from .layout import RunFolder
from .run_state import RunState

_OF_THE_LOGIN = r"""_|_.*_|_(MODULE|LMOD|CE_|P9K|ZSH).*|(OLD)?PWD|SHLVL|PS[0-9]|PROMPT.*|HIST.*|MAIL|HOSTNAME
    |COLUMNS|LINES|LS_?COLORS|COLOR.*|.*TERM.*|TMUX.*|STY|WINDOW.*|.*DISPLAY|XAUTHORITY|TMP(DIR)?|TEMP
    |MOTD_.*|.*_(PID|SOCK|SOCKET)
    |(SSH|XDG|DBUS|GPG|GNOME|KONSOLE|KITTY|VTE|VSCODE|SUDO|SYSTEMD|JOURNAL|SLURM|SGE|_?CONDOR|SUBMIT|PYTEST|MAKE).*
    |INVOCATION_ID|MFLAGS|KRB5CCNAME|.*SESSION.*"""
_SECRET = r".*(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|KEY|JWT|AUTH)(_.*)?"


def fingerprint(secrets: Iterable[str], salt: str | None = None) -> dict[str, Any]:
    salt, ignored = salt or os.urandom(8).hex(), re.compile(f"{_OF_THE_LOGIN}|{_SECRET}", re.VERBOSE | re.IGNORECASE)
    names = (name for name in os.environ.keys() - set(secrets) if not ignored.fullmatch(name))
    return {"salt": salt, "variables": {n: sha256(os.fsencode(salt + os.environ[n])).hexdigest()[:4] for n in names}}


def difference_warning(state: RunState, runs: Iterable[int]) -> str | None:
    """Warn if this shell's variables differ from those that one of these runs was submitted with."""
    for number in sorted(runs, reverse=True):
        with suppress(ValueError, TypeError, LookupError):
            then = files.read_json(RunFolder.numbered(state.folder.work, number).environment)
            now = fingerprint(state.plan.secret_variables, then["salt"])["variables"]
            if names := sorted({name for name, _ in now.items() ^ then["variables"].items()}):
                return (
                    f"results of run {number} are kept, but these variables have changed since: {some_of(names, 20)}. "
                    "If one affects the work, set it in the node's `env`, or submit with --force."
                )
    return None

"""The user's JSON web token. It is read anew for each request, so a file can be renewed in mid-run."""

from __future__ import annotations

import base64
import json
import os
import re
import stat
import time
from dataclasses import dataclass, field
from typing import Any

from submitter.engine import SchedulerError

VARIABLE = "SLURM_JWT"
_HOW_TO_GET_ONE = "`scontrol token lifespan=86400` on a login host prints a new one."


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    source: str

    @property
    def claims(self) -> dict[str, Any]:
        """Unverified: they only name the user and explain a refusal."""
        try:
            claims = json.loads(base64.urlsafe_b64decode(self.secret.split(".")[1] + "=="))
        except (IndexError, ValueError):
            return {}
        return claims if isinstance(claims, dict) else {}

    @property
    def user(self) -> str | None:
        name = self.claims.get("sun") or self.claims.get("username")
        return name if isinstance(name, str) else None

    @property
    def expired_at(self) -> float | None:
        expiry = self.claims.get("exp")
        return expiry if isinstance(expiry, (int, float)) and 0 < expiry < time.time() else None

    def refused(self, url: str) -> SchedulerError:
        if expiry := self.expired_at:
            cause = f"expired at {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(expiry))}"
        else:
            cause = f"was refused by {url}. It may be for another cluster or user"
        return SchedulerError(f"The token in {self.source} {cause}.\n  {_HOW_TO_GET_ONE}")

    def redact(self, text: str) -> str:
        return text.replace(self.secret, "[token]")


def read_token(path: str | None) -> Token:
    if text := os.environ.get(VARIABLE):
        source = VARIABLE
    elif path:
        source, text = path, _read_private(os.path.expanduser(path))
    else:
        raise SchedulerError(
            f"There is no token for slurmrestd.\n  Set {VARIABLE}, or `token_file` in the profile. {_HOW_TO_GET_ONE}"
        )
    # The prefix is what `scontrol token > FILE` leaves.
    secret = text.strip().removeprefix(f"{VARIABLE}=")
    if not re.fullmatch(r"[\w-]+(\.[\w=-]+){2,}", secret, re.ASCII):
        raise SchedulerError(f"{source} does not hold a JSON web token.\n  {_HOW_TO_GET_ONE}")
    return Token(secret, source)


def _read_private(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            if os.fstat(file.fileno()).st_mode & stat.S_IROTH:
                raise SchedulerError(f"Anyone can read the token file {path}, and act as you.\n  `chmod 600` it.")
            return file.read()
    except OSError as error:
        raise SchedulerError(f"The token file {path} cannot be read: {error.strerror}.\n  {_HOW_TO_GET_ONE}") from None

"""The JSON web token with which a user authenticates to Slurm."""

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

TOKEN_VARIABLE = "SLURM_JWT"
_HOW_TO_GET_ONE = "`scontrol token lifespan=86400` on a login host prints a new one."


@dataclass(frozen=True)
class Token:
    """The user's JSON web token. `source` is the variable or file that it came from."""

    secret: str = field(repr=False)
    source: str

    @property
    def claims(self) -> dict[str, Any]:
        """The token's payload. It is not verified, and serves only to name the user and explain a refusal."""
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

    def to_error(self, url: str) -> SchedulerError:
        """Explain why the server did not accept this token."""
        if expiry := self.expired_at:
            cause = f"expired at {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(expiry))}"
        else:
            cause = f"was refused by {url}. It may be for another cluster or user"
        return SchedulerError(f"The token in {self.source} {cause}.\n  {_HOW_TO_GET_ONE}")

    def redact(self, text: str) -> str:
        return text.replace(self.secret, "[token]")


def read_token(path: str | None) -> Token:
    """Read the token from SLURM_JWT, or else from the file. Each request does this, so the file can be renewed."""
    if text := os.environ.get(TOKEN_VARIABLE):
        source = TOKEN_VARIABLE
    elif path:
        source, text = path, _read_private(os.path.expanduser(path))
    else:
        raise SchedulerError(
            "There is no token for slurmrestd.\n"
            f"  Set {TOKEN_VARIABLE}, or `token_file` in the profile. {_HOW_TO_GET_ONE}"
        )
    # `scontrol token > FILE` writes this prefix.
    secret = text.strip().removeprefix(f"{TOKEN_VARIABLE}=")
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

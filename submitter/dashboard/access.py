"""Access control, against other users of the login host and other web sites in the browser."""

from __future__ import annotations

import hmac
import os
import re
import secrets
from collections.abc import Collection
from hashlib import sha256
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request

from ..errors import InputError
from ..spec.text import read_text
from ..store import files

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def restrict_access(app: Flask, token: str, host_names: Collection[str]) -> None:
    """Refuse requests that lack the token, use an unknown host name, or come from another site."""
    # Cookies ignore ports, so each dashboard needs its own cookie name.
    cookie = f"submit-{sha256(token.encode()).hexdigest()[:8]}"
    allowed = {*LOOPBACK_NAMES, *map(str.lower, host_names)}

    def is_token(text: str | None) -> bool:
        return text is not None and hmac.compare_digest(text.encode(errors="replace"), token.encode())

    @app.before_request
    def check_request() -> None:
        # The port is not checked, because an SSH tunnel may use another one.
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if _host_name(host) not in allowed:
            abort(403, "This host name is not allowed. Add it with --allow-host.")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            abort(403, "Requests from other sites are not allowed.")
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        if is_token(request.args.get("token")) or (scheme.lower() == "bearer" and is_token(bearer)):
            return
        if not is_token(request.cookies.get(cookie)):
            abort(401, "Open the address that the dashboard printed when it started, with its token.")
        if request.method == "POST" and origin is None:
            abort(403, "With the cookie, an action needs an Origin header.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        # A route that serves a user's file sets a stricter policy of its own.
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        if response.status_code != 403 and is_token(request.args.get("token")):
            response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response


def read_token(file: str | None) -> str:
    """Read the token from a file, creating the file if it is missing. Without a file, make a new token."""
    if file is None:
        return secrets.token_urlsafe(24)
    if not os.path.exists(file):
        try:
            files.replace(os.path.abspath(file), secrets.token_urlsafe(24) + "\n", mode=0o600)
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}", "Name another file.", file=file) from None
    if not re.fullmatch(r"[\w.~-]{16,}", token := read_text(file).strip(), re.ASCII):
        cause = "a token is 16 or more letters, digits or hyphens"
        raise InputError(cause, "Remove the file to get a new one.", file=file)
    return token

"""The HTTP client for slurmrestd."""

from __future__ import annotations

import getpass
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from submitter.engine import QueueFull, QueueFullOrRefused, SchedulerError, SchedulerUnreachable, redact

from . import replies, rest_replies
from .rest_options import RestOptions
from .rest_versions import NEWEST, OLDEST, Api
from .tokens import Token, read_token

if TYPE_CHECKING:
    import requests

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NOT_AUTHENTICATED = re.compile(r"authentication (error|failure)|invalid authentication|token.*expired", re.IGNORECASE)
_UNEXPLAINED = re.compile(r"Unspecified error|Unknown error|Zero Bytes")
"""Slurm 22.05 gives only these errors, both when it rejects a token and when the controller is down."""
_QUEUE_FULL = re.compile(r"MaxJobCount|create job record|Resource temporarily unavailable", re.IGNORECASE)
_ACCOUNTING_POLICY = "job submit limit"
"""slurmrestd gives one message for every limit of an account or a QOS, on the number of jobs or on one job's size."""
_TRY_LATER = (408, 429, 502, 503, 504)
_LOGGED_KEYS = ("job_id", "errors", "warnings", "status")
"""All that is logged of the reply to a request with a body. The rest may repeat that body."""


class RestReply(NamedTuple):
    """slurmrestd's reply to one request, with the token removed."""

    request: str
    status: int
    body: Mapping[str, Any]
    """Empty if the reply was not JSON."""
    errors: list[str]
    excerpt: str = ""

    @property
    def failed(self) -> bool:
        return self.status != 200 or bool(self.errors) or not self.body

    def describe(self) -> str:
        output = "".join(f"\n  {error[:500]}" for error in self.errors[:20])
        return f"`{self.request}` gave HTTP {self.status}" + (f":{output}" if output else ", and no answer from Slurm.")

    def read(self, parse: Callable[[Mapping[str, Any]], T]) -> T:
        """Parse the body. One in an unknown shape says nothing about the jobs, so it raises SchedulerUnreachable."""
        try:
            return parse(self.body)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise SchedulerUnreachable(
                f"The reply to `{self.request}` cannot be read: {error!r:.300}\n  {self.excerpt}"
            ) from None

    def to_error(self) -> SchedulerError:
        """Choose the exception for a failed request.

        Only an error from Slurm or a 4xx status shows that nothing was done. Otherwise the outcome is unknown.
        """
        output = "\n".join(self.errors)
        if _QUEUE_FULL.search(output) and self.body:
            return QueueFull(self.describe())
        if _ACCOUNTING_POLICY in output and self.body:
            return QueueFullOrRefused(self.describe())
        if self.status in _TRY_LATER or not (400 <= self.status < 500 or (self.body and output)):
            return SchedulerUnreachable(self.describe())
        return replies.to_error(self.describe(), output)


class Client:
    """Sends requests to slurmrestd. It repeats none that changes anything, because that could submit a job twice."""

    def __init__(self, options: RestOptions) -> None:
        self._options = options
        self.url = options.url.rstrip("/")

    def token(self) -> Token:
        return read_token(self._options.token_file)

    def user(self, token: Token) -> str:
        return self._options.user or token.user or getpass.getuser()

    def address(self, api: Api, path: str, area: str = "slurm") -> str:
        return f"{self.url}/{area}/{api.name}/{path}"

    def find_api(self) -> Api:
        """Ping each API version, newest first. That costs far less than the OpenAPI document, which is megabytes."""
        pinned = self._options.pinned_version
        for version in [pinned] if pinned else range(NEWEST, OLDEST - 1, -1):
            api = Api.assumed(version)
            reply = self.call("GET", api, "ping")
            if reply.status == 404:
                continue
            if reply.failed:
                raise reply.to_error()
            return Api(version, reply.read(rest_replies.release) or api.release)
        wanted = f"v0.0.{pinned}" if pinned else f"any version from v0.0.{OLDEST} to v0.0.{NEWEST}"
        raise SchedulerError(f"{self.url} does not serve Slurm's API in {wanted}.\n  Check `url` and `api_version`.")

    def call(
        self, method: str, api: Api, path: str, body: Mapping[str, Any] | None = None, *, area: str = "slurm"
    ) -> RestReply:
        """Make one request. Redirects and rejected tokens raise, and other errors are returned in the reply."""
        token, address = self.token(), self.address(api, path, area)
        started = time.monotonic()
        try:
            response = self._send(method, address, token, body)
        except SchedulerError as error:
            _log_request(method, address, started, "failed", str(error))
            raise
        text = token.redact(response.content.decode(errors="replace"))
        logged = text if body is None else _without_echo(text)
        _log_request(method, address, started, f"gave HTTP {response.status_code}", logged)
        if 300 <= response.status_code < 400:
            target = token.redact(response.headers.get("Location", "another address"))
            raise SchedulerError(
                f"{address} redirects to {target}, and the token is not sent on.\n  If you trust it, put it in `url`."
            )
        reply = RestReply(f"{method} {address}", response.status_code, _json_object(text), [], _excerpt(text))
        errors = reply.read(rest_replies.parse_errors) if reply.body else [reply.excerpt] * bool(reply.excerpt)
        if reply.status in (401, 511) or any(map(_NOT_AUTHENTICATED.search, errors)):
            raise token.to_error(self.url)
        reply = reply._replace(errors=errors)
        if reply.status == 500 and (not errors or _UNEXPLAINED.search(errors[0])):
            if token.expired_at:
                raise token.to_error(self.url)
            raise SchedulerUnreachable(
                f"Either the token in {token.source} is not valid at {self.url}, or the controller is down.\n"
                f"  {reply.describe()}"
            )
        return reply

    def _send(self, method: str, address: str, token: Token, body: Mapping[str, Any] | None) -> requests.Response:
        import ssl

        import requests

        headers = {"X-SLURM-USER-NAME": self.user(token), "X-SLURM-USER-TOKEN": token.secret}
        headers |= {"Accept": "application/json", **({} if body is None else {"Content-Type": "application/json"})}
        # Paths and variables that are not UTF-8 are sent byte for byte.
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="surrogateescape")
        bundle = self._options.ca_bundle and os.path.expanduser(self._options.ca_bundle)
        timeout_s = self._options.timeout_s
        try:
            with requests.Session() as session:
                # Otherwise a proxy set in the environment would see the token, and ~/.netrc would add a credential.
                session.trust_env = False
                session.verify = bundle or ssl.get_default_verify_paths().cafile or True
                send = partial(
                    session.request,
                    method,
                    address,
                    headers=headers,
                    data=data,
                    timeout=timeout_s,
                    allow_redirects=False,
                )
                try:
                    return send()
                except requests.ConnectionError as error:
                    # A busy slurmrestd resets a connection now and then.
                    if method != "GET" or not isinstance(_root_cause(error), ConnectionResetError):
                        raise
                return send()
        except requests.Timeout:
            raise SchedulerUnreachable(f"{self.url} gave no answer within {timeout_s:g} s.") from None
        except OSError as error:
            cause = _root_cause(error)
            output = token.redact(str(cause))
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise SchedulerError(
                    f"The certificate of {self.url} cannot be verified: {cause.verify_message}.\n"
                    "  Check `url`, and name your site's certificate authority in `ca_bundle`."
                ) from None
            if not isinstance(error, requests.RequestException) or isinstance(error, ValueError):
                raise SchedulerError(f"No request can be made to {self.url}: {output}") from None
            raise SchedulerUnreachable(f"{self.url} gave no answer: {output}") from None


def _log_request(method: str, address: str, started: float, outcome: str, text: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        # A reply is JSON, so a variable's value would appear in it with JSON's escapes.
        escaped = {name: json.dumps(value, ensure_ascii=False)[1:-1] for name, value in os.environ.items()}
        elapsed_s, path = time.monotonic() - started, urlsplit(address).path
        logger.debug("%s %s took %.3f s and %s\n%s", method, path, elapsed_s, outcome, redact(text, escaped))


def _without_echo(text: str) -> str:
    """Return the parts of a reply that do not repeat the request, which has the job's script and environment."""
    if not (reply := _json_object(text)):
        return f"[{len(text):,} characters that are not a reply from Slurm]"
    return json.dumps({key: reply[key] for key in _LOGGED_KEYS if key in reply}, ensure_ascii=False)


def _excerpt(text: str) -> str:
    return " ".join(text[:5000].split())[:300]


def _json_object(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _root_cause(error: BaseException) -> BaseException:
    """Return the original error, which requests wraps in several others."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error

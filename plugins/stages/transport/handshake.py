"""The handshake in which both ends prove that they have the run's secret, without sending it.

The server sends a greeting and a random challenge. The client answers with a challenge of its own and its proof, and
the server with its proof, or with zeros to refuse. A proof covers both challenges, so it is of no use a second time.
"""

from __future__ import annotations

import hmac
import os
from collections.abc import Callable

from .frames import Reading

GREETING = b"dag-submitter/1\n"
"""The number is the protocol's version."""
TOKEN_BYTES = 32
"""The length of a challenge, and of a proof."""
REFUSAL = bytes(TOKEN_BYTES)

Send = Callable[[list[memoryview]], object]


class HandshakeFailed(Exception):
    """The message says what the other end did, and follows its name."""


def admit_client(send: Send, secret: bytes) -> Reading[None]:
    """Take the server's part. A stranger makes it read no more than two tokens."""
    challenge = os.urandom(TOKEN_BYTES)
    send([memoryview(GREETING + challenge)])
    answer = yield from read_bytes(2 * TOKEN_BYTES)
    challenges = challenge + answer[:TOKEN_BYTES]
    if not hmac.compare_digest(answer[TOKEN_BYTES:], _proof(secret, b"client", challenges)):
        send([memoryview(REFUSAL)])
        raise HandshakeFailed("does not have this run's secret")
    send([memoryview(_proof(secret, b"server", challenges))])


def greet_server(send: Send, secret: bytes) -> Reading[None]:
    """Take the client's part."""
    if (yield from read_bytes(len(GREETING))) != GREETING:
        raise HandshakeFailed("is not part of this run, or has another version of dag-submitter")
    challenge = os.urandom(TOKEN_BYTES)
    challenges = (yield from read_bytes(TOKEN_BYTES)) + challenge
    send([memoryview(challenge + _proof(secret, b"client", challenges))])
    answer = yield from read_bytes(TOKEN_BYTES)
    if answer == REFUSAL:
        raise HandshakeFailed("refused this run's secret")
    if not hmac.compare_digest(answer, _proof(secret, b"server", challenges)):
        raise HandshakeFailed("does not have this run's secret")


def read_bytes(count: int) -> Reading[bytes]:
    buffer = bytearray(count)
    yield memoryview(buffer)
    return bytes(buffer)


def _proof(secret: bytes, side: bytes, challenges: bytes) -> bytes:
    return hmac.digest(secret, GREETING + side + challenges, "sha256")

"""Requests and replies between the roles of a run, over TCP. `streams` adds one-way streams.

    with Server(meeting, "server.0") as server:
        for request in server:                     # until another thread calls server.stop()
            request.reply({"part": 0}, {"rows": first}, more=True)
            request.reply({"part": 1}, {"rows": rest})

    with Client(meeting, "server.0") as client:    # or Client(meeting, ("10.0.0.7", 5000))
        call = client.request({"op": "pull"}, {"keys": keys})   # returns at once, so many can be outstanding
        for part in call:                          # or call.result(), for a reply in one part
            use(part.header, part.arrays["rows"])

A header is a small JSON object. Arrays are sent without a copy, so leave them unchanged until the peer has them.
Received arrays are writable, aligned and the receiver's to keep.
"""

from .base import TIMEOUT_S, Closing, RemoteError, Timeout, TransportError
from .frames import BadMessage, Message
from .rpc_client import Client, Peer
from .rpc_server import Request, Server
from .streams import Receiver, Sender

__all__ = [
    "TIMEOUT_S",
    "BadMessage",
    "Client",
    "Closing",
    "Message",
    "Peer",
    "Receiver",
    "RemoteError",
    "Request",
    "Sender",
    "Server",
    "Timeout",
    "TransportError",
]

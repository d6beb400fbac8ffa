"""A private folder in which the roles of one attempt find each other."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import SubmitError
from ..store import files

LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915


class Meeting:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)

    @classmethod
    def create(cls, folder: str | os.PathLike[str], roles: Mapping[str, int]) -> Meeting:
        """Make the folder. Only its owner can enter it, because other users share the cluster."""
        os.makedirs(os.path.dirname(os.path.abspath(folder)), exist_ok=True)
        os.mkdir(folder, 0o700)
        meeting = cls(folder)
        files.replace(f"{meeting.folder}/secret", os.urandom(32).hex(), mode=0o600)
        meeting.publish("roles", dict(roles))
        return meeting

    @property
    def roles(self) -> dict[str, int]:
        """How many ranks each role has."""
        roles: dict[str, int] = self.lookup("roles")
        return roles

    @property
    def secret(self) -> bytes:
        with open(f"{self.folder}/secret", "rb") as file:
            return file.read()

    def publish(self, name: str, value: Any) -> None:
        """Share any JSON value but None, such as a rank's endpoint under the name `server.0`."""
        files.replace(f"{self.folder}/{name}.json", files.encode(value))

    def publish_if_first(self, name: str, value: Any) -> bool:
        """Share a value unless the name has one. Of many callers on many hosts, exactly one gets True."""
        return files.create(f"{self.folder}/{name}.json", files.encode(value))

    def peek(self, name: str) -> Any:
        """Return a published value, or None if there is none yet."""
        return files.read_json(f"{self.folder}/{name}.json", fresh=True)

    def lookup(self, name: str, timeout_s: float = 300) -> Any:
        """Wait for a value to be published, and return it."""
        deadline, pause_s = time.monotonic() + timeout_s, 0.005
        while (value := self.peek(name)) is None:
            if time.monotonic() > deadline:
                raise SubmitError(f"{name} did not announce itself in {self.folder} within {timeout_s:g} s")
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 0.2)
        return value

    def host_of(self, role: str, rank: int) -> str:
        """The scheduler's name for the host that runs this rank."""
        return str((self.peek("layout") or {}).get(f"{role}.{rank}") or os.uname().nodename)

    @property
    def address(self) -> str:
        """Where this process should listen: loopback if all roles share a host, else an address that they can reach."""
        if os.environ.get("SUBMIT_NETWORK", network_id()) == network_id():
            return os.environ.get("SUBMIT_ADDRESS", LOOPBACK)
        # A wrapper has moved this process into a network of its own.
        return address_towards(())


def network_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}:{os.stat('/proc/self/ns/net').st_ino}"


def own_addresses() -> list[str]:
    """This host's IPv4 addresses, except loopback. The one that its name resolves to comes first."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
            except OSError:
                continue
            found.append(socket.inet_ntoa(reply[20:24]))
    try:
        named = socket.gethostbyname(socket.gethostname())
    except OSError:
        named = ""
    return sorted((address for address in found if not address.startswith("127.")), key=named.__ne__)


def address_towards(peers: Iterable[str]) -> str:
    """Ask the routing table which of this host's addresses faces the peers. No packet is sent."""
    own = own_addresses()
    # Every host can have the same private bridge address, which leads nowhere else.
    for peer in (peer for peer in peers if peer not in own):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex((peer, 9)) == 0:
                return str(probe.getsockname()[0])
    return own[0] if own else LOOPBACK

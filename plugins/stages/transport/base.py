"""The transport's errors and timeout, and the base class of everything that holds a connection."""

from abc import ABC, abstractmethod

from typing_extensions import Self

from submitter import SubmitError

TIMEOUT_S = 300.0
"""The default timeout of every wait."""


class TransportError(SubmitError):
    """A peer is dead, is unreachable or has refused us. The message gives its name and address."""


class Timeout(TransportError):
    """Nothing arrived in time. The wait may be repeated."""


class RemoteError(TransportError):
    """The server answered with `Request.fail`. The connection is still good."""


class Closing(ABC):
    """A context manager that calls `close` on exit."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""What can go wrong with a peer."""

from abc import ABC, abstractmethod

from typing_extensions import Self

from submitter import SubmitError


class TransportError(SubmitError):
    """A peer is dead, unreachable or refuses us. The text names it and its address."""


class Timeout(TransportError):
    """Nothing arrived in time. The wait may be repeated."""


class RemoteError(TransportError):
    """The server answered with `Request.fail`. The connection is still good."""


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

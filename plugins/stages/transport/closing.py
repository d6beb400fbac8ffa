"""The base of whatever holds a connection."""

from abc import ABC, abstractmethod

from typing_extensions import Self


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

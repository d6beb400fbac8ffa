"""Finds the images among a run's results. Only a file that is in a record, and is still as recorded, is one."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

from ..errors import StorageError, storage_errors
from ..planning.plan import digest
from ..store.layout import RunFolder
from ..store.records import Checker, TaskFiles
from ..store.run_state import RunState
from ..store.status import NodeStatus, Status

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".bmp", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".exr")
MAX_BYTES_HASHED_FOR_A_PAGE = 1 << 20
"""A larger file that has only a new time is compared with its record when its thumbnail is made."""
MAX_TASKS_SEARCHED = 100


class Changed(Exception):
    """The file is gone, or is no longer what the run made."""


def is_within(path: Path, folder: str) -> bool:
    """Check that a path is in the folder once links are followed. A task can leave a link to anywhere."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


class Image(NamedTuple):
    """The record of an image file."""

    path: str
    size: int
    mtime_ns: int
    digest: str
    chunk: int | None  # None if the node's chunks share it
    work: str
    is_output: bool  # declared in `outputs`, and so it may be anywhere

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    @property
    def id(self) -> str:
        """Stands for the file in addresses, so that no request names a path."""
        return digest([self.path, self.size, self.digest or self.mtime_ns])

    def _find(self, *, quickly: bool = False) -> tuple[str, os.stat_result]:
        """Return the file's real path and its status. Raises Changed or OSError."""
        real = os.path.realpath(self.path)
        # The folders of an output are the user's choice, and may be links to other disks.
        if not (self.is_output and not os.path.islink(self.path)) and not is_within(Path(real), self.work):
            raise Changed
        found = os.stat(real)
        if not stat.S_ISREG(found.st_mode) or found.st_size != self.size:
            raise Changed
        is_put_off = quickly and self.digest and self.size > MAX_BYTES_HASHED_FOR_A_PAGE
        if found.st_mtime_ns != self.mtime_ns and not is_put_off and not _has_content(self, found.st_mtime_ns):
            raise Changed
        return real, found

    def seems_as_recorded(self) -> bool:
        try:
            self._find(quickly=True)
        except (Changed, OSError):
            return False
        return True

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file. Raises Changed unless it is as recorded, also if it is written to while it is open."""
        try:
            real, checked = self._find()
            descriptor = os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise Changed from error

        def check_again() -> None:
            now = os.fstat(descriptor)
            if not os.path.samestat(now, checked) or (now.st_size, now.st_mtime_ns) != (self.size, checked.st_mtime_ns):
                raise Changed

        with os.fdopen(descriptor, "rb") as file:
            check_again()
            yield file
            check_again()


@lru_cache(maxsize=4096)
def _has_content(image: Image, _mtime_ns: int) -> bool:
    """Whether a file with another time has the recorded content. The time is only part of the cache's key."""
    return Checker().first_change("", [list(image[:4])]) is None


_repeated_runs: WeakKeyDictionary[RunState, RunState] = WeakKeyDictionary()


def _records(status: Status, node: NodeStatus, chunk: int | None) -> list[TaskFiles]:
    """A task's records or, without a chunk, the record of the files that the node's chunks share."""
    state = status.run_state
    # Asking for the attempts also reads the journals of a run that has succeeded, and these hold the records.
    if not node.latest_attempts or (chunk is not None and node.states[chunk] != "succeeded"):
        return []
    try:
        with storage_errors():
            if state.header.repeats:  # A run that had nothing to do has no records of its own.
                if state not in _repeated_runs:
                    _repeated_runs[state] = RunState.load(RunFolder.numbered(status.work, state.header.repeats))
                state = _repeated_runs[state]
            position = state.plan.positions[node.name]
            own = None if chunk is None else state.records[position].tasks.get(chunk)
            shared = state.records.current_shared(position) if chunk is None or node.total == 1 else None
    except StorageError:
        return []
    return [record for record in (own, shared) if record]


def recorded_images(status: Status, node: NodeStatus, chunk: int | None) -> Iterator[Image]:
    """Yield the images in a task's record or, without a chunk, in the node's. A node's only task has both."""
    for record in _records(status, node, chunk):
        for is_output, files in ((False, record.own), (True, record.outputs)):
            for name, size, mtime_ns, content in files:
                if size > 0 and name.lower().endswith(SUFFIXES):
                    path = os.path.join(status.plan.cwd if is_output else node.out, name)
                    yield Image(path, size, mtime_ns, content, chunk, status.work, is_output)


class Gallery(NamedTuple):
    """The first images of a task or a node."""

    images: list[Image]
    changed: int  # how many of the first are gone, or are no longer as recorded
    has_more: bool


def gallery(status: Status, node: NodeStatus, chunk: int | None, limit: int) -> Gallery:
    """List a task's images or, without a chunk, a node's. Those of its tasks are among them, unless a grid has them."""
    chunks: Sequence[int | None] = [chunk]
    if node.total == 1:
        chunks = [0]
    elif chunk is None and node.total and node.task(0).item is None:
        chunks = [None, *range(min(node.total, MAX_TASKS_SEARCHED))]
    first = list(islice((image for one in chunks for image in recorded_images(status, node, one)), limit + 1))
    images = [image for image in first[:limit] if image.seems_as_recorded()]
    return Gallery(images, len(first[:limit]) - len(images), len(first) > limit)


def first_image(status: Status, node: NodeStatus, chunk: int) -> Image | None:
    return next(filter(Image.seems_as_recorded, islice(recorded_images(status, node, chunk), 3)), None)

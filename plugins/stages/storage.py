"""Storing arrays on disk, with a format version. Files appear whole, by rename, and nothing is pickled."""

from __future__ import annotations

import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from submitter.stage import InputError

from .arrays import Array

AnyPath: TypeAlias = str | os.PathLike[str]

FORMAT = 2
"""The highest format that this version reads. Format 2 added sparse tables."""
FIRST_FORMAT = 1
"""Everything is written in the lowest format that holds it, so that earlier versions refuse only what they must."""
MANIFEST = "manifest.json"
REDO = "Run the node that wrote it again, with --redo."
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` once it is complete and on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


class FolderWriter:
    """Writes `.npy` files and then a manifest. A folder without a manifest is incomplete, and is never read."""

    def __init__(self, folder: AnyPath, kind: str, version: int = FIRST_FORMAT) -> None:
        self._folder = Path(folder)
        self._kind, self._version = kind, version
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / MANIFEST).unlink(missing_ok=True)

    def add(self, name: str, array: Array) -> None:
        self.add_pieces(name, [array], array.dtype, array.shape[1:])

    def add_pieces(self, name: str, pieces: Iterable[Array], dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        """Store the concatenation of `pieces`, holding one of them at a time."""
        with self.appending(name, dtype, row_shape) as append:
            for piece in pieces:
                append(piece)

    @contextmanager
    def appending(
        self, name: str, dtype: DTypeLike, row_shape: tuple[int, ...] = ()
    ) -> Iterator[Callable[[Array], None]]:
        """Give a function that appends a piece to an array, so that several arrays can be written side by side."""
        length = 0

        def append(piece: Array) -> None:
            nonlocal length
            if piece.shape[1:] != row_shape:
                raise ValueError(f"{name} has rows of shape {row_shape}, not {piece.shape[1:]}")
            file.write(np.ascontiguousarray(piece, dtype).data)
            length += len(piece)

        header = {"descr": np.dtype(dtype).str, "fortran_order": False}
        with replacing(self._folder / f"{name}.npy") as file:
            npy.write_array_header_1_0(file, {**header, "shape": (0, *row_shape)})
            yield append
            file.seek(0)  # NumPy pads the header so that the first axis can grow in place
            npy.write_array_header_1_0(file, {**header, "shape": (length, *row_shape)})

    def finish(self, **facts: object) -> None:
        """Complete the folder by writing its manifest. `facts` are JSON values for `FolderReader.facts`."""
        write_text(self._folder / MANIFEST, _manifest(self._kind, facts, self._version))


class FolderReader:
    """Memory-maps what a `FolderWriter` wrote."""

    def __init__(self, folder: AnyPath, kind: str) -> None:
        self._folder = folder = Path(folder)
        manifest = folder / MANIFEST
        if not manifest.is_file():
            remedy = "Check that the argument names the right node's folder, and that the node has run."
            raise InputError(f"no stored {kind} here", remedy, file=folder)
        with reading(manifest):
            self.facts = _checked_facts(manifest.read_bytes(), kind, manifest)

    def __getitem__(self, name: str) -> Array:
        path = self._folder / f"{name}.npy"
        with reading(path):
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def stamp_of(folder: AnyPath) -> list[str | int] | None:
    """Identify this host and what is now stored in a folder, or return None if that is not possible.

    A writer removes the manifest first and makes a new one last. So an unchanged stamp means unchanged arrays.
    """
    try:
        found = (Path(folder) / MANIFEST).stat()
        return [_BOOT_ID.read_bytes().hex(), found.st_dev, found.st_ino, found.st_mtime_ns]
    except OSError:
        return None


def save_archive(path: Path, kind: str, arrays: Mapping[str, Array], **facts: object) -> None:
    """Store arrays that must be replaced together, as one `.npz` file."""
    members: dict[str, Any] = {**arrays, MANIFEST: np.array(_manifest(kind, facts).encode())}
    with replacing(path) as file:
        np.savez(file, **members)


def load_archive(path: Path, kind: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """Load the arrays and the facts that `save_archive` stored."""
    with reading(path), path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        facts = _checked_facts(archive[MANIFEST].item(), kind, path)
        return {name: archive[name] for name in archive.files if name != MANIFEST}, facts


def _manifest(kind: str, facts: Mapping[str, object], version: int = FIRST_FORMAT) -> str:
    return json.dumps({"format": version, "kind": kind, "facts": facts}) + "\n"


def _checked_facts(text: bytes, kind: str, path: Path) -> dict[str, Any]:
    manifest = json.loads(text)
    if manifest["format"] > FORMAT:
        cause = f"written in format {manifest['format']}, and this version reads up to format {FORMAT}"
        raise InputError(cause, f"Upgrade dag-submitter. Or: {REDO}", file=path)
    if manifest["kind"] != kind:
        cause = f"expected a stored {kind}, found a stored {manifest['kind']}"
        raise InputError(cause, "Check that the argument names the right node's folder.", file=path)
    return dict(manifest["facts"])


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report what goes wrong with a stored file or folder as damage to it."""
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"missing or damaged ({error})", REDO, file=path) from error

"""`run.json`: a short description of a run, so that runs can be listed without reading their plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import InputError, StorageError
from . import files
from .layout import FORMAT, RunFolder

DAMAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
"""What reading a damaged file raises."""


@dataclass(frozen=True)
class Header:
    id: str
    number: int
    label: str
    name: str
    file: str | None
    """The pipeline file, relative to the work folder."""
    engine: str
    created: float
    keys: dict[str, bool]
    """Each node's key, and whether this run owns it, which means that it may have changed that node's results."""
    format: int = FORMAT


def read_header(folder: RunFolder) -> Header:
    try:
        data = files.read_json(folder.header)
        if data["format"] > FORMAT:
            cause = f"this run has format {data['format']}, newer than this dag-submitter reads ({FORMAT})"
            raise InputError(cause, "Upgrade dag-submitter. The run is untouched.", file=folder.path)
        return Header(**{name: data[name] for name in Header.__dataclass_fields__})
    except DAMAGE_ERRORS as error:
        raise damaged(folder.header) from error


def damaged(path: str) -> StorageError:
    return StorageError(f"{path} is damaged or missing.\n  Restore it, or move that run's folder away.")


def run_numbers(work: str) -> list[int]:
    """The numbers of the work folder's runs, newest first."""
    return sorted((int(name) for name in files.list_names(f"{work}/runs") if name.isdecimal()), reverse=True)


def newest_first(work: str) -> Iterator[tuple[RunFolder, Header]]:
    for number in run_numbers(work):
        folder = RunFolder.numbered(work, number)
        yield folder, read_header(folder)

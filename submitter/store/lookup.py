"""Lists a work folder's runs by their `run.json`, and finds the one that the user has named."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ..errors import InputError, StorageError, report_damage
from . import files
from .layout import FORMAT, RunFolder

logger = logging.getLogger(__name__)

_RUN_ID = re.compile(r"([0-9]{1,9})(-[a-z0-9]{6})?")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Header:
    """`run.json`, which is small so that runs can be listed without reading their plans."""

    id: str
    number: int
    label: str
    name: str
    file: str | None
    """The pipeline file, relative to the work folder."""
    engine: str
    created: float
    keys: dict[str, bool]
    """Each node's key, and whether this run may have changed that node's results."""
    format: int = FORMAT
    work: str | None = None
    """Where the work folder was when the run was made. Format 1 has neither this nor the fields below."""
    cwd: str | None = None
    """The tasks' folder, relative to the work folder."""
    names_files: bool = False
    """Whether a node has `inputs`, `publish`, or `outputs` outside its own folder."""
    repeats: int | None = None
    """The number of a run whose results are all this one's. They are read from there, along with the journals."""

    @property
    def pipeline(self) -> str:
        """Tells one pipeline's runs from another's."""
        return self.file or self.name


def read_header(folder: RunFolder) -> Header:
    with report_damage(folder.header):
        data = files.read_json(folder.header)
        if data["format"] > FORMAT:
            cause = f"this run has format {data['format']}, newer than this dag-submitter reads ({FORMAT})"
            raise InputError(cause, "Upgrade dag-submitter. The run is untouched.", file=folder.path)
        return Header(**{name: data[name] for name in Header.__dataclass_fields__ if name in data})


def edit_warning(folder: RunFolder, header: Header) -> str | None:
    """Say so if the pipeline file has been changed since the run was made, because the run keeps its own plan."""
    file = os.path.normpath(f"{folder.work}/{header.file}")
    with suppress(OSError):
        # Both times are a file server's, so this host's clock plays no part.
        if header.file and os.path.getmtime(file) > os.path.getmtime(folder.header):
            return (
                f"{os.path.basename(file)} has been edited since run {header.id} was submitted, and this ignores the "
                "edits. To use them, submit the pipeline again."
            )
    return None


def run_numbers(work: str) -> list[int]:
    """The numbers of the work folder's runs, newest first."""
    return sorted((int(name) for name in files.list_names(f"{work}/runs") if name.isdecimal()), reverse=True)


def newest_first(work: str) -> Iterator[tuple[RunFolder, Header]]:
    """List the runs. One whose `run.json` is damaged or gone is passed over."""
    for number in run_numbers(work):
        folder = RunFolder.numbered(work, number)
        try:
            yield folder, read_header(folder)
        except StorageError:
            logger.info("passing over the damaged run %s", folder.path)


def work_folder(work: PathLike | None, beside: PathLike = ".") -> str:
    return os.path.abspath(work or os.path.join(beside, ".submit"))


def as_typed(path: str) -> str:
    """Name a path through the links by which the shell entered the current folder, as PWD has them.

    Workers may reach the same folders through such a link, and not by where it leads on this host.
    """
    typed = os.path.normpath(os.environ.get("PWD", ""))
    with suppress(OSError):
        real = os.getcwd()
        while typed != real and os.path.isabs(typed) and os.path.samefile(typed, real) and real != "/":
            if f"{path}/".startswith(f"{real}/"):
                return typed + path[len(real) :]
            typed, real = os.path.dirname(typed), os.path.dirname(real)
    return path


def state_folder() -> str:
    """Where this user's own notes on runs are kept."""
    return f"{os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')}/dag-submitter"


def _links_folder() -> str:
    return f"{state_folder()}/runs"


def remember(folder: RunFolder, run_id: str) -> None:
    """Link to the run from the user's state folder, so that its id works from anywhere. A failure is harmless."""
    with suppress(OSError):
        os.makedirs(_links_folder(), exist_ok=True)
        os.symlink(folder.path, f"{_links_folder()}/{run_id}")


def forget(run_id: str) -> None:
    with suppress(OSError):
        os.unlink(f"{_links_folder()}/{run_id}")


def remembered_runs() -> dict[str, str]:
    """The work folder of each run that this user has started, by the run's id. The folder may have gone since."""
    found, links = {}, _links_folder()
    with suppress(OSError):
        for run_id in os.listdir(links):
            with suppress(OSError):
                found[run_id] = os.readlink(f"{links}/{run_id}").rpartition("/runs/")[0]
    return found


def is_run_id(text: str) -> bool:
    return bool(_RUN_ID.fullmatch(text))


def runs_of(target: PathLike | None, work: PathLike | None) -> tuple[str, Iterator[tuple[RunFolder, Header]]]:
    """Return the work folder and its runs, newest first: all of them, or those of one pipeline file."""
    if target is None or os.path.isdir(target):
        folder = work_folder(work, target or ".")
        return folder, newest_first(folder)
    folder = work_folder(work, os.path.dirname(os.path.abspath(target)))
    file = os.path.realpath(target)
    return folder, (run for run in newest_first(folder) if is_of_file(*run, file))


def is_of_file(folder: RunFolder, header: Header, real_path: str) -> bool:
    """Whether the run was made from this pipeline file."""
    return bool(header.file) and os.path.realpath(os.path.normpath(f"{folder.work}/{header.file}")) == real_path


def find_run(target: PathLike | None, work: PathLike | None) -> RunFolder:
    """Find a run by its id or number, or the latest run of a pipeline file or a folder (by default, this one)."""
    if isinstance(target, str) and not os.path.isfile(target) and (match := _RUN_ID.fullmatch(target)):
        candidates = [RunFolder.numbered(work_folder(work), int(match[1]))]
        if match[2] and not work:
            candidates.append(RunFolder(os.path.realpath(f"{_links_folder()}/{target}")))
        for folder in candidates:
            if os.path.isdir(folder.path) and (not match[2] or read_header(folder).id == target):
                return folder
        raise InputError(
            f"there is no run {target} in {work_folder(work)}", "`submit runs` lists them; --work DIR looks elsewhere."
        )
    looked_in, runs = runs_of(target, work)
    if latest := next(runs, None):
        return latest[0]
    if target is not None and not os.path.exists(target):
        raise InputError(
            f"{os.fspath(target)!r} is neither a run nor a pipeline file", "`submit runs` lists the runs here."
        )
    of = f" of {os.fspath(target)}" if target is not None else ""
    raise InputError(f"there is no run{of} in {looked_in}", "Name the pipeline file or a run's id, or give --work DIR.")

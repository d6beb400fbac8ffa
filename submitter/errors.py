"""The exceptions that callers catch. Each has the exit code that `submit` returns for it."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class SubmitError(Exception):
    """The base class of every error that has a message for the user."""

    exit_code = 1


class InputError(SubmitError):
    """The input was refused, and nothing was submitted."""

    exit_code = 2

    def __init__(self, cause: str, remedy: str = "", *, file: object = "", place: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.file = str(file)
        self.place = place

    def __str__(self) -> str:
        message = ": ".join(part for part in (self.file, self.place, self.cause) if part)
        return f"{message}\n  {self.remedy}" if self.remedy else message


class SchedulerError(SubmitError):
    """The scheduler refused a request, or could not be reached."""

    exit_code = 3


class SchedulerUnreachable(SchedulerError):
    """The scheduler gave no clear answer, so the request may or may not have taken effect."""


class QueueFull(SchedulerError):
    """The site's limit on queued jobs is reached. The same request can succeed later."""


class QueueFullOrRefused(QueueFull):
    """The scheduler's reply fits both a full queue and a job that breaks the site's rules."""


class JobsHidden(SchedulerError):
    """The scheduler may not show this user the run's jobs, so nothing can be decided."""


class StorageError(SubmitError):
    """The run folder could not be written or read."""


class RunFailed(SubmitError):
    """A run ended in a state other than `succeeded`."""


def why_unsupported() -> str | None:
    """Say so if this system lacks what runs are built on, as Windows does."""
    import signal

    if hasattr(signal, "SIGHUP"):
        return None
    return "dag-submitter runs on Linux, and not on Windows. Use it on a Linux host, or in WSL."


def cause_and_remedy(error: ValueError | str) -> tuple[str, str]:
    """Split the message of one of our parsers or validators. Its last sentence is the remedy."""
    cause, _, remedy = str(error).rpartition(". ")
    return (cause, remedy) if cause else (remedy, "")


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a file system error into a StorageError."""
    try:
        yield
    except (TimeoutError, BrokenPipeError):
        raise
    except OSError as error:
        raise storage_error(error) from error


@contextmanager
def report_damage(path: str) -> Iterator[None]:
    """Turn what reading a damaged file of a run raises into a StorageError."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise StorageError(
            f"{path} is damaged or missing.\n  Restore it, or remove that run with `submit clean`."
        ) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """In a background process, turn an expected error into a message on standard error and exit code 1."""
    try:
        yield
    except OSError as error:
        sys.exit(str(storage_error(error)))
    except SubmitError as error:
        sys.exit(str(error))


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def storage_error(error: OSError) -> StorageError:
    action = "Make room on that disk" if is_disk_full(error) else "Fix that problem"
    remedy = f"{action}, then submit again or `submit resume`. Finished tasks are kept."
    if error.errno == errno.EMLINK:
        remedy = "The work folder needs hard links. Name a folder on another file system with --work DIR."
    subject = error.filename or "the work folder"
    return StorageError(f"cannot write or read {subject}: {error.strerror or error}\n  {remedy}")

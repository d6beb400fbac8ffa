"""What a job inherits from the submitting machine, and how its follow-ups reach Slurm without the token."""

from __future__ import annotations

import os
import shutil

from submitter.engine import SchedulerError, run_command

from .commands import SlurmEngine
from .environment import scrubbed_environment
from .rest_options import RestOptions
from .rest_token import Token

ORIGIN = "SUBMIT_SLURM_REST"
"""In a job: the API version and the address that its run was submitted through."""
_USUAL_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/slurm/bin", "/usr/local/slurm/bin")


def job_environment(token: Token, version: int, url: str) -> dict[str, str]:
    """The token is left out under any name. This machine's SLURM_CONF would mean nothing on a worker."""
    inherited = {
        name: value
        for name, value in scrubbed_environment().items()
        if token.secret not in value and not name.startswith("SLURM_")
    }
    # sbatch passes the umask on in this way. Without it, results would get slurmd's.
    umask = os.umask(0o077)
    os.umask(umask)
    return inherited | {"SLURM_UMASK": f"0{umask:03o}", ORIGIN: f"{version} {url}"}


def inherited_version(url: str) -> int | None:
    """None unless this process is in a job that came through that server."""
    version, _, origin = os.environ.get(ORIGIN, "").partition(" ")
    return int(version) if origin == url and version.isdecimal() else None


class WorkerCommands(SlurmEngine):
    """The `slurm` engine, with its commands in a folder that the inherited PATH may lack."""

    def __init__(self, options: RestOptions, folder: str) -> None:
        self.options, self._folder = options, folder

    def _path(self, program: str) -> str:
        return os.path.join(self._folder, program)


def find_commands(options: RestOptions) -> str | None:
    """The first folder whose commands work on this host."""
    chosen = options.worker_commands
    folders = [os.path.expanduser(chosen)] if isinstance(chosen, str) else [*os.get_exec_path(), *_USUAL_FOLDERS]
    for folder in filter(os.path.isabs, dict.fromkeys(folders)):
        if all(shutil.which(program, path=folder) for program in SlurmEngine.programs):
            try:
                argv = [os.path.join(folder, "sbatch"), "--version"]
                if run_command(argv, env=scrubbed_environment(), timeout_s=options.timeout_s).code == 0:
                    return folder
            except SchedulerError:
                continue
    return None

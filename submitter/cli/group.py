"""Finds the command, and turns errors into messages and exit codes."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys

import click

from .. import __version__
from ..errors import InputError, SubmitError
from . import completion, controlling, hosts, onboarding, starting, viewing, watching

INTERRUPTED = 130


class _Commands(click.Group):
    """A first word that is no command is a pipeline file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in ("-h", "--help", "--version") and self.get_command(ctx, args[0]) is None:
            self._check_for_misspelt_command(ctx, args[0])
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def _check_for_misspelt_command(self, ctx: click.Context, word: str) -> None:
        if word.isalpha() and not os.path.exists(word):
            from ..names import suggest

            raise InputError(f"{word!r} is neither a command nor a file", suggest(word, self.list_commands(ctx)))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands or not cmd_name.isidentifier():
            return self.commands.get(cmd_name)
        from ..registry import installed, load_plugin

        command: click.Command | None = load_plugin("command", cmd_name) if cmd_name in installed("command") else None
        return command

    def list_commands(self, ctx: click.Context) -> list[str]:
        from ..registry import installed

        return list(dict.fromkeys([*self.commands, *installed("command")]))


@click.group(
    cls=_Commands,
    commands=[
        *starting.COMMANDS,
        *watching.COMMANDS,
        *viewing.COMMANDS,
        *controlling.COMMANDS,
        *onboarding.COMMANDS,
        *hosts.COMMANDS,
        *completion.COMMANDS,
    ],
    subcommand_metavar="PIPELINE [FLAGS] | COMMAND [ARGS]...",
    options_metavar="",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="dag-submitter %(version)s")
def commands() -> None:
    """Run a graph of tasks on this machine or on a cluster.

    \b
      submit pipeline.json                  run it here
      submit pipeline.json --engine slurm   hand it to the cluster, and exit
      submit run --help                     list all flags

    RUN is a run's id, or a pipeline file for its latest run. Without it, the latest run here is meant.
    """


def main() -> None:
    # Most commands build many objects and free none, so frequent searches for cycles would be a third of their time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        if request := os.environ.get(completion.VARIABLE):
            return completion.answer(commands, request)
        sys.exit(commands.main(prog_name="submit", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except SubmitError as error:
        from .output import printable

        click.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(INTERRUPTED)

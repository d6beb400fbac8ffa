"""The entry point: finds the command, adds `-v` to it, and turns errors into messages and exit codes."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
from itertools import dropwhile

import click

from .. import __version__
from ..errors import InputError, SubmitError, why_unsupported
from ..names import suggest
from . import control_commands, run_commands, setup_commands, view_commands
from .options import COMPLETION_VARIABLE, VERBOSE_FLAGS
from .output import printable, show_debug_log

INTERRUPTED = 130


def _set_verbose(context: click.Context, _option: click.Parameter, verbose: bool) -> None:
    if verbose and not context.resilient_parsing:
        show_debug_log()


_verbose = click.option(
    *VERBOSE_FLAGS, is_flag=True, expose_value=False, callback=_set_verbose, help="Log each step to standard error."
)


def _add_verbose(command: click.Command) -> None:
    """Add `-v` to a command and its subcommands. A plugin's own flag of that name keeps its meaning."""
    if not any(flag in VERBOSE_FLAGS for parameter in command.params for flag in parameter.opts):
        _verbose(command)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _add_verbose(subcommand)


class _Commands(click.Group):
    """The built-in commands and the plugins' commands. A first word that is neither is taken for a pipeline file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = next(dropwhile(lambda word: word in VERBOSE_FLAGS, args), None)
        if first is not None and first not in ("-h", "--help", "--version") and self.get_command(ctx, first) is None:
            self._check_for_misspelt_command(ctx, first)
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def _check_for_misspelt_command(self, ctx: click.Context, word: str) -> None:
        if word.isalpha() and not os.path.exists(word):
            raise InputError(f"{word!r} is neither a command nor a file", suggest(word, self.list_commands(ctx)))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.commands.get(cmd_name)
        if command is None and cmd_name.isidentifier():
            from ..registry import installed, load_plugin

            command = load_plugin("command", cmd_name) if cmd_name in installed("command") else None
        if command is not None:
            _add_verbose(command)
        return command

    def list_commands(self, ctx: click.Context) -> list[str]:
        from ..registry import installed

        return list(dict.fromkeys([*self.commands, *installed("command")]))


@click.group(
    cls=_Commands,
    commands=[*run_commands.COMMANDS, *control_commands.COMMANDS, *view_commands.COMMANDS, *setup_commands.COMMANDS],
    subcommand_metavar="PIPELINE [FLAGS] | COMMAND [ARGS]...",
    options_metavar="",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="dag-submitter %(version)s")
@_verbose
def commands() -> None:
    """Run a graph of tasks on this machine or on a cluster.

    \b
      submit pipeline.json                  run it here
      submit pipeline.json --engine slurm   submit it to the cluster, and exit
      submit run --help                     list all flags

    RUN is a run's id, or a pipeline file for its latest run. The default is the latest run in this folder.
    """


def main() -> None:
    if why := why_unsupported():
        sys.exit(f"error: {why}")
    # Most commands build many objects and free none, so frequent garbage collection would take a third of the time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        if request := os.environ.get(COMPLETION_VARIABLE):
            from .completion import print_completions

            return print_completions(commands, request)
        sys.exit(commands.main(prog_name="submit", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except SubmitError as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(INTERRUPTED)

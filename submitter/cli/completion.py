"""Shell completion. Scripts, commands and flags are click's; a value is completed by the word that its help shows."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from ..errors import SubmitError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem, ShellComplete

VARIABLE = "_SUBMIT_COMPLETE"
"""Set by the shell's script, to SHELL_complete."""
SHELLS = ("bash", "zsh", "fish")
MAX_RUNS_OFFERED = 20


@click.command()
@click.argument("shell", type=click.Choice(SHELLS))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. For bash: eval "$(submit completion bash)"."""
    click.echo(_protocol(context.find_root().command, shell).source())


def answer(commands: click.Group, request: str) -> None:
    shell = _protocol(commands, request.partition("_")[0])
    words, typed = shell.get_completion_args()
    # Bash splits `--engine=slurm` into three words.
    words = [word for word in words if word != "="]
    context = click.Context(commands)
    if words or typed.startswith("-"):
        command = commands.get_command(context, words[0]) if words else commands
        if command is None:
            words, command = ["run", *words], commands.commands["run"]
        for parameter in command.params:
            if parameter.type is click.STRING:
                parameter.type = _Completed()
        items = shell.get_completions(words, typed)
    else:
        items = _or_files(commands.list_commands(context), typed)
    click.echo("\n".join(map(shell.format_completion, items)))


def _protocol(commands: click.Command, shell: str) -> ShellComplete:
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    if kind is None:
        raise click.UsageError(f"{VARIABLE} names no shell. Unset it.")
    return kind(commands, {}, "submit", VARIABLE)


class _Completed(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        shown = param.metavar or (param.name or "").upper()
        if shown.strip("[]") == "DIR":
            return [CompletionItem(incomplete, type="dir")]
        names: list[str] = []
        # A broken file or run offers nothing, and its error would garble the line being typed.
        with suppress(SubmitError, OSError):
            names.extend(_names(ctx, param.name, shown))
        takes_file = any(word in shown for word in ("FILE", "PIPELINE", "RUN")) and not ctx.params.get("words")
        return _or_files(names, incomplete) if takes_file else _matching(names, incomplete)


def _names(context: click.Context, parameter: str | None, shown: str) -> Iterator[str]:
    from itertools import islice

    from ..registry import installed
    from ..store.header import newest_first
    from ..store.lookup import work_folder
    from .watching import open_task

    work, words = context.params.get("work"), context.params.get("words") or ()
    if parameter == "engine":
        yield from installed("engine")
    if "RUN" in shown and not words:
        yield from (header.id for _, header in islice(newest_first(work_folder(work)), MAX_RUNS_OFFERED))
    if parameter == "words":
        run, node, _ = open_task(words, work)
        yield from () if node else run.node_names
    elif "NODE" in shown and context.args:
        # While a flag lacks its value, click leaves the arguments unparsed.
        yield from _nodes_in(context.args[0])


def _nodes_in(file: str) -> list[str]:
    """Not through a plugin's reader, which may start its application."""
    from pathlib import Path

    from ..spec.documents import read_document

    match read_document(Path(file)).data:
        case {"nodes": dict(by_name)}:
            return list(map(str, by_name))
        case {"nodes": list(entries)}:
            return [str(entry["name"]) for entry in entries if isinstance(entry, dict) and "name" in entry]
    return []


def _matching(names: Iterable[str], typed: str) -> list[CompletionItem]:
    from click.shell_completion import CompletionItem

    # Bash would insert a name unquoted.
    return [CompletionItem(name) for name in names if name.startswith(typed) and shlex.quote(name) == name]


def _or_files(names: Iterable[str], typed: str) -> list[CompletionItem]:
    """A shell offers either our words or its own files, so the files that compete with a word are given as words."""
    from click.shell_completion import CompletionItem

    from ..registry import installed

    if not (found := _matching(names, typed)):
        return [CompletionItem(typed, type="file")]
    suffixes = tuple(f".{suffix}" for suffix in ("json", "yaml", "yml", *installed("reader")))
    here = sorted(name + "/" * os.path.isdir(name) for name in os.listdir() if not name.startswith("."))
    return found + _matching((name for name in here if name.lower().endswith(("/", *suffixes))), typed)


COMMANDS = [completion]

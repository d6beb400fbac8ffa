"""Answers a shell's request to complete a word."""

# click writes the scripts, parses the line, and completes flags and choices. This module adds what it cannot do: a
# first word that is a command or a file, names offered together with files, `--flag=value` in bash, and values
# chosen by a flag's metavar, which also serves plugins' commands.

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class

from ..errors import SubmitError
from ..registry import installed
from .options import COMPLETION_VARIABLE, VERBOSE_FLAGS, open_task

MAX_RUNS_OFFERED = 20


def completer_for(commands: click.Command, shell: str) -> ShellComplete:
    kind = get_completion_class(shell)
    if kind is None:
        raise click.UsageError(f"{COMPLETION_VARIABLE} names no shell. Unset it.")
    return kind(commands, {}, "submit", COMPLETION_VARIABLE)


def print_completions(commands: click.Group, request: str) -> None:
    shell = completer_for(commands, request.partition("_")[0])
    words, typed = shell.get_completion_args()
    # Bash splits `--engine=slurm` into three words.
    words = [word for word in dropwhile(lambda word: word in VERBOSE_FLAGS, words) if word != "="]
    context = click.Context(commands)
    if words or typed.startswith("-"):
        command = commands.get_command(context, words[0]) if words else commands
        if command is None:
            words, command = ["run", *words], commands.commands["run"]
        for parameter in command.params:
            if parameter.type is click.STRING:
                parameter.type = _CompletedString()
        items = shell.get_completions(words, typed)
    else:
        items = _or_files(commands.list_commands(context), typed)
    click.echo("\n".join(map(shell.format_completion, items)))


class _CompletedString(click.types.StringParamType):
    """A string that is completed according to its metavar, such as DIR, RUN or NODE."""

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        metavar = param.metavar or (param.name or "").upper()
        if metavar.strip("[]") == "DIR":
            return [CompletionItem(incomplete, type="dir")]
        names: list[str] = []
        # A broken file or run offers nothing, and its error would garble the line being typed.
        with suppress(SubmitError, OSError):
            names.extend(_names(ctx, param.name, metavar))
        takes_file = any(word in metavar for word in ("FILE", "PIPELINE", "RUN")) and not ctx.params.get("words")
        return _or_files(names, incomplete) if takes_file else _matching(names, incomplete)


def _names(context: click.Context, parameter: str | None, metavar: str) -> Iterator[str]:
    from ..store.lookup import newest_first, work_folder

    work, words = context.params.get("work"), context.params.get("words") or ()
    if parameter == "engine":
        yield from installed("engine")
    if "RUN" in metavar and not words:
        yield from (header.id for _, header in islice(newest_first(work_folder(work)), MAX_RUNS_OFFERED))
    if parameter == "words":
        run, node, _ = open_task(words, work)
        yield from () if node else run.node_names
    elif "NODE" in metavar and context.args:
        # While a flag lacks its value, click leaves the arguments unparsed.
        yield from _nodes_in(context.args[0])


def _nodes_in(file: str) -> list[str]:
    """List a JSON or YAML pipeline's nodes. Plugins' readers are not used, because they may start an application."""
    from ..spec.documents import read_document

    match read_document(Path(file)).data:
        case {"nodes": dict(by_name)}:
            return list(map(str, by_name))
        case {"nodes": list(entries)}:
            return [str(entry["name"]) for entry in entries if isinstance(entry, dict) and "name" in entry]
    return []


def _matching(names: Iterable[str], typed: str) -> list[CompletionItem]:
    # Names that need quotes are left out, because bash would insert them unquoted.
    return [CompletionItem(name) for name in names if name.startswith(typed) and shlex.quote(name) == name]


def _or_files(names: Iterable[str], typed: str) -> list[CompletionItem]:
    """Offer the matching names and pipeline files. The shell adds files itself only if we offer no name."""
    if not (found := _matching(names, typed)):
        return [CompletionItem(typed, type="file")]
    suffixes = tuple(f".{suffix}" for suffix in ("json", "yaml", "yml", *installed("reader")))
    here = sorted(name + "/" * os.path.isdir(name) for name in os.listdir() if not name.startswith("."))
    return found + _matching((name for name in here if name.lower().endswith(("/", *suffixes))), typed)

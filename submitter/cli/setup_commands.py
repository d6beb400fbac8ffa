"""Commands that set up a new project, site, editor or shell."""

from __future__ import annotations

import os
import shlex
import textwrap
from pathlib import Path

import click

from ..errors import InputError
from . import options
from .output import print_json, printable

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.argument("folder", metavar="[DIR]", default=".")
@click.option("--example", metavar="NAME", help="basic (the default) or gnn.")
@click.option("--profile", is_flag=True, help="Write DIR/profile.yaml from the scheduler's hosts and limits instead.")
@click.option("--engine", metavar="NAME|FILE", help="For --profile. Default: the scheduler found on the PATH.")
def init(folder: str, example: str | None, profile: bool, engine: str | None) -> None:
    """Write a first pipeline, or a profile for this site."""
    from ..onboarding import starters
    from ..spec.profile import find_profile

    if (example and profile) or (engine and not profile):
        raise InputError(
            "--engine needs --profile, and --example cannot be used with --profile", "Run `submit init` once for each."
        )
    if profile:
        chosen = find_profile(engine or os.environ.get("SUBMIT_ENGINE") or starters.detect_engine())
        path = starters.write_profile(Path(folder), chosen)
    else:
        path = starters.write_pipeline(Path(folder), example or "basic")
    click.echo(path)
    click.echo(f"Next: submit {'doctor --engine ' * profile}{shlex.quote(str(path))}", err=True)


@click.command()
@options.engine
@click.option("--work", metavar="DIR", default=".", help="The folder to test. Default: this one.")
@click.option("--timeout", type=click.FloatRange(min=0), default=300, metavar="SECONDS", help="Wait this long.")
@options.as_json
def doctor(engine: str | None, work: str, timeout: float, as_json: bool) -> int:
    """Test the site with a small job. Reports what works, and how to fix what does not."""
    from ..onboarding.doctor import examine

    findings = []
    for finding in examine(engine, work, timeout):
        findings.append(finding)
        if not as_json:
            text = printable(finding.detail) + (f"\nFix: {finding.fix}" if finding.fix else "")
            result = click.style(finding.result.ljust(9), fg=_COLOURS[finding.result])
            click.echo(f"{result}{finding.check:25}{textwrap.indent(text, ' ' * 34).lstrip()}")
    failed = any(finding.result == "failed" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": [finding.to_json() for finding in findings]})
    return int(failed)


@click.command()
def schema() -> None:
    """Print the JSON Schema of pipeline files, for editors."""
    from ..spec.schema import pipeline_schema

    print_json(pipeline_schema(), indent=2)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. For bash: eval "$(submit completion bash)"."""
    from .completion import completer_for

    click.echo(completer_for(context.find_root().command, shell).source())


COMMANDS = [init, doctor, schema, completion]

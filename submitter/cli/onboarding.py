"""Commands for a new user or a new site."""

from __future__ import annotations

import os
import shlex
import textwrap

import click

from ..errors import InputError
from . import options

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.argument("folder", metavar="[DIR]", default=".")
@click.option("--example", metavar="NAME", help="basic (the default) or gnn.")
@click.option("--profile", is_flag=True, help="Write DIR/profile.yaml from the scheduler's hosts and limits instead.")
@click.option("--engine", metavar="NAME|FILE", help="For --profile. Default: the scheduler whose commands are here.")
def init(folder: str, example: str | None, profile: bool, engine: str | None) -> None:
    """Write a first pipeline, or a profile for this site."""
    from pathlib import Path

    from ..onboarding import starters
    from ..onboarding.site_profile import detect_engine
    from ..spec.profile import find_profile

    if (example and profile) or (engine and not profile):
        raise InputError("--engine goes with --profile, and --example without it", "Run `submit init` once for each.")
    if profile:
        chosen = find_profile(engine or os.environ.get("SUBMIT_ENGINE") or detect_engine())
        path = starters.write_profile(Path(folder), chosen)
    else:
        path = starters.write_pipeline(Path(folder), example or "basic")
    click.echo(path)
    click.echo(f"Next: submit {'doctor --engine ' * profile}{shlex.quote(str(path))}", err=True)


@click.command()
@options.engine
@click.option("--work", metavar="DIR", default=".", help="The folder to try. Default: this one.")
@click.option("--timeout", type=click.FloatRange(min=0), default=300, metavar="SECONDS", help="For the small job.")
@options.as_json
def doctor(engine: str | None, work: str, timeout: float, as_json: bool) -> int:
    """Send a small job, and report what works and how to fix what does not."""
    from ..onboarding.doctor import examine
    from .output import print_json, printable

    findings = []
    for finding in examine(engine, work, timeout):
        findings.append(finding)
        if not as_json:
            text = printable(finding.detail) + (f"\nFix: {finding.fix}" if finding.fix else "")
            result = click.style(finding.result.ljust(9), fg=_COLOURS[finding.result])
            click.echo(f"{result}{finding.check:25}{textwrap.indent(text, ' ' * 34).lstrip()}")
    failed = any(finding.result == "failed" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": [finding._asdict() for finding in findings]})
    return int(failed)


COMMANDS = [init, doctor]

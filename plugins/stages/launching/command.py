"""The `submit train` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from submitter.commands import run_flags

_COUNT = click.IntRange(min=1)


@click.command()
@click.option("--model", "model_file", metavar="FILE", required=True, help="The model file.")
@click.option("--server-num", type=_COUNT, metavar="N", help="Table servers.")
@click.option("--worker-num", type=_COUNT, metavar="N", help="Trainers.")
@click.option("--sender-num", type=_COUNT, metavar="N", help="Samplers.")
@click.option("--hosts", type=_COUNT, metavar="N", help="On a cluster, spread the roles over N hosts.")
@click.option("--start-port", type=click.IntRange(1, 65535), metavar="PORT", help="Default: free ports.")
@click.option(
    "--log-dir",
    type=click.Path(file_okay=False, resolve_path=True),
    metavar="DIR",
    help="Also write each role's log here.",
)
@run_flags
def train(model_file: str, engine: str | None, params: dict[str, str], **flags: Any) -> int:
    """Train a model, in one process or as samplers, workers and table servers."""
    from submitter.commands import submit_and_follow, warn

    from ..model_base import Layout
    from .engines import choose_engine
    from .model_file import read_model_file, settings_table
    from .training_pipeline import training_pipeline

    chosen = choose_engine(engine)
    given = {name: value for name in Layout.model_fields if (value := flags.pop(name, None)) is not None}
    name, model = read_model_file(Path(model_file), params, site=chosen.settings, flags=given)
    model = chosen.adapt(model, warn)
    pipeline = training_pipeline(Path(model_file), name, model, chosen.launch)
    click.echo(settings_table(name, model, chosen), err=flags["as_json"])
    return submit_and_follow(pipeline, engine=chosen.scheduler, **flags)


for _option in train.params:
    if isinstance(_option, click.Option) and _option.name == "engine":
        _option.help = "Single (the default), LocalCluster, LocalMPI, or a site profile."

"""The commands `submit train` and `submit predict`."""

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
    training = read_model_file(Path(model_file), params, site=chosen.settings, flags=given)
    training = training._replace(model=chosen.adapt(training.model, warn))
    pipeline = training_pipeline(Path(model_file), training.name, training.model, chosen.launch, training.sweep)
    click.echo(settings_table(training, chosen), err=flags["as_json"])
    return submit_and_follow(pipeline, engine=chosen.scheduler, **flags)


@click.command()
@click.option("--trained", metavar="FOLDER", required=True, help="A train node's folder. FOLDER@ITEM names a chunk's.")
@click.option("--out", metavar="FILE", required=True, help="The CSV file to write.")
@click.option("--embeddings", is_flag=True, help="Write each node's vector instead of its prediction.")
@click.option("--chunks", type=_COUNT, metavar="N", help="Divide the rows among N tasks. Default: by the data's size.")
@run_flags
def predict(trained: str, out: str, embeddings: bool, chunks: int | None, params: dict[str, str], **flags: Any) -> int:
    """Apply a trained model to its own data, or to new data."""
    from submitter.commands import find_finished_task, submit_and_follow, warn

    from .engines import BUILT_IN
    from .prediction_pipeline import prediction_pipeline

    task = find_finished_task(trained)
    file = Path(out).expanduser().absolute()
    pipeline = prediction_pipeline(task, file, params, embeddings=embeddings, chunks=chunks, warn=warn)
    if (flags["engine"] or "").lower() in BUILT_IN:
        flags["engine"] = "local"
    return submit_and_follow(pipeline, **flags | {"work": flags["work"] or task.work})


def _reword(command: click.Command, **texts: str) -> None:
    """Give some of the usual run flags a help text of this command's own."""
    for option in command.params:
        if isinstance(option, click.Option) and option.name in texts:
            option.help = texts[option.name]


_reword(train, engine="Single (the default), LocalCluster, LocalMPI, or a site profile.")
_reword(
    predict,
    params="Name new data: data, edges, features, labels or nodes.",
    work="Where state is kept. Default: the trained run's work folder.",
)

"""Builds the pipeline for a model: its preparation nodes, and then `train`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from submitter import InputError, Pipeline

from ..model_base import Level, Model, Role, code_files, module_file
from .engines import Launch
from .mpi_launcher import ROLE_LOGS_VARIABLE
from .sweep import Sweep, escape_placeholders, fields_in

STAGE = "train-model"


def training_pipeline(
    file: Path, name: str, model: Model[Any, Any], launch: Launch, sweep: Sweep | None = None
) -> Pipeline:
    folder, layout, roles = file.absolute().parent, model.layout, model.roles()
    _check_code(sweep.variants if sweep else [model], file)
    preparation = {node: _escaped(keys) for node, keys in model.preparation().items()}
    args: dict[str, Any] = {
        "model": name,
        "sampler": escape_placeholders(model.sampler.model_dump(mode="json")),
        "train": escape_placeholders(model.train.model_dump(mode="json")),
        # Arguments are part of the node's key, so settings that cannot change the result are left out.
        "layout": layout.model_dump(mode="json", exclude={"hosts", "log_dir", "retries"}),
        "prepared": {node: f"{{{{ nodes.{node}.out }}}}" for node in preparation},
        "mpi": launch == "mpi",
    }
    work = {"stage": STAGE, "args": args}
    node: dict[str, Any] = {
        "needs": list(preparation),
        "retries": layout.retries,
        "outputs": [f"{{{{ out }}}}/{output}" for output in model.outputs],
    }
    if model.train.trainer and not sweep:
        # The stage names this file too, but finished results have it in their keys by its absolute path.
        node["inputs"] = escape_placeholders([module_file(model.train.trainer, folder, "train.trainer") or ""])
    if launch == "roles":
        node["roles"] = {
            role_name: {**work, "count": role.count, "service": role.service, **role.levels}
            for role_name, role in roles.items()
        }
    else:
        node |= work | _highest_levels(roles.values())
    if layout.hosts > 1:
        node["resources"] = {"hosts": layout.hosts}
    if layout.log_dir is not None:
        logs = escape_placeholders(str(folder / layout.log_dir.expanduser()))
        node["env"] = {ROLE_LOGS_VARIABLE: logs + "/{{ chunk.index }}" if sweep else logs}
    if sweep:
        _divide_into_variants(sweep, preparation, node, args)
    return Pipeline.from_dict({"name": name, "nodes": {**preparation, "train": node}}, folder=folder, file=file)


def _divide_into_variants(
    sweep: Sweep, preparation: dict[str, dict[str, Any]], train: dict[str, Any], args: dict[str, Any]
) -> None:
    """Give `train` a chunk for each variant, and the preparation one for each distinct way to read the data."""
    ((name, prepare),) = preparation.items()
    sampler = sweep.templates("sampler")
    args["sampler"] |= sampler
    args["train"] |= sweep.templates("train")
    train["chunks"] = {"matrix": sweep.matrix}
    if args["layout"]["start_port"] or args["sampler"].get("port"):
        train["max_parallel"] = 1
    read = {setting for variant in sweep.variants for setting in variant.preparation()[name]["args"]} & sampler.keys()
    if not (of_data := sweep.only(fields_in([sweep.varied["sampler"][setting] for setting in read]))):
        return
    prepare["args"] |= {setting: sampler[setting] for setting in read}
    prepare |= {"chunks": {"matrix": of_data}, "inputs": [prepare["args"]["data"]]}
    others = sweep.only(sweep.matrix.keys() - of_data.keys())
    train |= {"needs": [], "chunks": {"each": name} | ({"matrix": others} if others else {})}
    args["prepared"][name] = f"{{{{ nodes.{name}.chunk.out }}}}"


def _escaped(node: dict[str, Any]) -> dict[str, Any]:
    """Escape the keys of a preparation node that hold the user's text."""
    return {key: escape_placeholders(value) if key in ("args", "inputs") else value for key, value in node.items()}


def _check_code(models: Iterable[Model[Any, Any]], file: Path) -> None:
    """Refuse a network or trainer that cannot be found, with its place in the model file."""
    try:
        for model in models:
            code_files(model.train, file.absolute().parent)
    except InputError as error:
        raise InputError(error.cause, error.remedy, file=file, place=f"train.{error.place}") from None


def _highest_levels(roles: Iterable[Role]) -> dict[str, str]:
    highest: dict[str, str] = {}
    for role in roles:
        for kind, level in role.levels.items():
            highest[kind] = max(level, highest.get(kind, level), key=get_args(Level).index)
    return highest

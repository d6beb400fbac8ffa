"""Builds the pipeline for a model: its preparation nodes, and then `train`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from submitter import InputError, Pipeline

from ..model_base import Level, Model, Role
from .engines import Launch
from .mpi_launcher import ROLE_LOGS_VARIABLE

STAGE = "train-model"


def training_pipeline(file: Path, name: str, model: Model[Any, Any], launch: Launch) -> Pipeline:
    folder, layout = file.absolute().parent, model.layout
    sampler, train = (_escape_placeholders(section.model_dump(mode="json")) for section in (model.sampler, model.train))
    escaped = replace(model, sampler=model.sampler.model_validate(sampler), train=model.train.model_validate(train))
    preparation, roles = escaped.preparation(), model.roles()
    args = {
        "model": name,
        "sampler": sampler,
        "train": train,
        # Arguments are part of the node's key, so settings that cannot change the result are left out.
        "layout": layout.model_dump(mode="json", exclude={"hosts", "log_dir", "retries"}),
        "prepared": {node: f"{{{{ nodes.{node}.out }}}}" for node in preparation},
        "mpi": launch == "mpi",
    }
    work = {"stage": STAGE, "args": args}
    node: dict[str, Any] = {
        "needs": list(preparation),
        "retries": layout.retries,
        "inputs": _escape_placeholders(_trainer_sources(model.train.trainer, file)),
        "outputs": [f"{{{{ out }}}}/{output}" for output in model.outputs],
    }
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
        node["env"] = {ROLE_LOGS_VARIABLE: _escape_placeholders(str(folder / layout.log_dir.expanduser()))}
    return Pipeline.from_dict({"name": name, "nodes": {**preparation, "train": node}}, folder=folder, file=file)


def _highest_levels(roles: Iterable[Role]) -> dict[str, str]:
    highest: dict[str, str] = {}
    for role in roles:
        for kind, level in role.levels.items():
            highest[kind] = max(level, highest.get(kind, level), key=get_args(Level).index)
    return highest


def _trainer_sources(reference: str | None, file: Path) -> list[str]:
    """Find the source file of the user's trainer, without running it. As an input, an edit to it reruns `train`."""
    if reference is None:
        return []
    top, *inner = reference.partition(":")[0].split(".")
    spec = find_spec(top) or PathFinder.find_spec(top, [str(file.absolute().parent)])
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    if spec is None:
        remedy = "Put it beside the model file, or install it."
        raise InputError(f"cannot find the module of {reference}", remedy, file=file, place="train.trainer")
    return [spec.origin] if spec.origin and spec.has_location else []


def _escape_placeholders(value: Any) -> Any:
    """Escape `{{` in the user's values, so that planning does not expand them a second time."""
    if isinstance(value, dict):
        return {key: _escape_placeholders(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_escape_placeholders(entry) for entry in value]
    return value.replace("{{", "{{ '{{' }}") if isinstance(value, str) else value

"""The arguments of the `prepare` stage: which files hold the graph, and what is to be learned from it.

Planning imports this module, so it must not import heavy libraries.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from .model_base import OPTIONAL, Seed, Settings

Scaling = Literal["auto", "rows", "columns", "none"]
TaskName = Literal["classify", "regress", "multilabel", "link"]
Name = Annotated[str | None, OPTIONAL]
Names = Annotated[tuple[str, ...], OPTIONAL]

NONE = "none"
"""Stands for a file or a column that the data does not have."""
OGB_RAW, OGB_SPLITS, OGB_NODE_COUNT = "raw", "split", "num-node-list.csv.gz"


def is_none(name: str | None) -> bool:
    return name is not None and name.lower() == NONE


class DataFile(Settings):
    """A file of the graph. A column is named by its heading, or by its number from 1."""

    file: Name = Field(default=None, description="Without it, the file is looked for in `data`")
    array: Name = Field(default=None, description="The array to take from an .npz file that has several")


class EdgesFile(DataFile):
    src: Name = None
    dst: Name = None
    split: Name = Field(default=None, description="For `link`, a column that says which edges are held out")


class LabelsFile(DataFile):
    node: Name = None
    label: Names = Field(default=(), description="One column, or several of 0s and 1s")
    split: Name = Field(default=None, description="A column, or the name of a folder in OGB's `split`")
    transform: Annotated[Literal["log"] | None, OPTIONAL] = None


class FeaturesFile(DataFile):
    node: Name = None
    columns: Names = Field(default=(), description="Without it, all columns of numbers")
    lists: Annotated[Literal["indices", "vectors"] | None, OPTIONAL] = Field(
        default=None, description="What the lists of a JSON map hold"
    )


class PrepareArgs(Settings):
    data: str = Field("", description="A graph folder. With neither this nor `edges`, a graph is generated")
    directed: bool = Field(False, description="Keep edges one-way instead of adding their reverses")
    scaling: Scaling = "auto"
    shards: int = Field(4, ge=1, le=1024)
    seed: Seed = Field(0, description="For a generated graph or split")
    edges: Annotated[EdgesFile | None, OPTIONAL] = None
    labels: Annotated[LabelsFile | None, OPTIONAL] = None
    features: Annotated[FeaturesFile | None, OPTIONAL] = Field(None, description="A file, or `none`")
    nodes: Annotated[DataFile | None, OPTIONAL] = Field(None, description="The node id of each feature row")
    task: Annotated[TaskName | None, OPTIONAL] = None

    @field_validator("edges", "labels", "features", "nodes", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return {"file": os.fspath(value)} if value else None
        if value is None or isinstance(value, dict | DataFile):
            return value
        raise ValueError(f"{value!r} does not name a file. Write a path, or a mapping with `file` and column names.")

    @field_validator("task", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() or None if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_files(self) -> PrepareArgs:
        if self.edges and is_none(self.edges.file):
            raise ValueError("a graph needs edges. Set `edges` to their file.")
        described = (self.edges, self.labels, self.features, self.nodes)
        if self.is_generated and any(part and not is_none(part.file) for part in described):
            raise ValueError("no file is given for the edges. Set `edges` to their file, or `data` to a graph folder.")
        if self.labels and self.labels.transform and self.task not in (None, "regress"):
            raise ValueError(f"`labels.transform` is for amounts, and the task is {self.task}. Set `task: regress`.")
        return self

    @property
    def is_generated(self) -> bool:
        return not self.data and not (self.edges and self.edges.file)

    def locate(self, file: str, folder: Path = Path()) -> str:
        """Return the path of a named file: in `data` if it is there, and otherwise from the current `folder`."""
        file = os.path.expanduser(file)
        inside = os.path.join(os.path.expanduser(self.data), file)
        return inside if os.path.exists(folder / inside) or not os.path.exists(folder / file) else file

    def input_paths(self, folder: Path = Path()) -> list[str]:
        """Return the folders and files that are read, for a node's `inputs`. `folder` is where the task will run."""
        files = [part.file for part in (self.edges, self.labels, self.features, self.nodes) if part]
        paths = [self.locate(file, folder) for file in files if file and not is_none(file)]
        raw = os.path.expanduser(self.data)
        splits = os.path.join(raw, os.pardir, OGB_SPLITS)
        if raw and os.path.exists(folder / raw / OGB_NODE_COUNT) and os.path.exists(folder / splits):
            paths.append(splits)
        return list(dict.fromkeys([self.data, *paths]))


class PrepareStageArgs(PrepareArgs):
    like: Annotated[Path | None, OPTIONAL] = Field(
        None, description="The folder of another prepare node, whose task, feature columns and scaling are used"
    )

"""The arguments of the `prepare` stage: which files hold the graph, and what is to be learned from it.

Planning imports this module, so it must not import heavy libraries.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from submitter.stage import StageArgs

from .model_base import OPTIONAL, Seed, Settings

Scaling = Literal["auto", "rows", "columns", "none"]
TaskName = Literal["classify", "regress", "multilabel", "link"]


class EdgesFile(StageArgs):
    file: str
    src: str | None = None
    dst: str | None = None


class LabelsFile(StageArgs):
    file: str
    node: str | None = None
    label: str | None = None
    split: str | None = None
    transform: Literal["log"] | None = None


class FeaturesFile(StageArgs):
    file: str


class PrepareArgs(Settings):
    data: str = Field("", description="A graph folder; empty generates a graph")
    directed: bool = Field(False, description="Keep edges one-way instead of adding their reverses")
    scaling: Scaling = "auto"
    shards: int = Field(4, ge=1, le=1024)
    seed: Seed = Field(0, description="For a generated graph or split")
    edges: Annotated[EdgesFile | str | None, OPTIONAL] = None
    labels: Annotated[LabelsFile | str | None, OPTIONAL] = None
    features: Annotated[FeaturesFile | str | None, OPTIONAL] = None
    task: Annotated[TaskName | None, OPTIONAL] = None

    def input_paths(self) -> list[str]:
        """Return the folders and files that are read, for a node's `inputs`."""
        return [self.data]


class PrepareStageArgs(PrepareArgs):
    like: Annotated[Path | None, OPTIONAL] = Field(
        None, description="The folder of another prepare node, whose task, feature columns and scaling are used"
    )

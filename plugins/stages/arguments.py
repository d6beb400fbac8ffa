"""The arguments of the four stages."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field

from submitter.stage import StageArgs

from .settings import SamplingSettings, Scaling, Seed, TrainingSettings


class PrepareArgs(StageArgs):
    data: str = Field("", description="A graph folder; empty generates a graph")
    directed: bool = Field(False, description="Keep edges one-way instead of adding their reverses")
    scaling: Scaling = "auto"
    shards: int = Field(4, ge=1, le=1024)
    seed: Seed = Field(0, description="For a generated graph or split")


class SampleArgs(SamplingSettings):
    graph: Path = Field(description="The folder of the prepare node")


class PullArgs(StageArgs):
    graph: Path = Field(description="The folder of the prepare node")
    batches: Path = Field(description="The folder of the sample node")


class TrainArgs(TrainingSettings, PullArgs):
    rows: Path = Field(description="The folder of the pull node")

"""The arguments of the four graph stages, and the sections of a GCN's model file.

Planning imports this module, so it must not import heavy libraries.
"""

from __future__ import annotations

from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from submitter.stage import StageArgs

from .data_settings import PrepareArgs
from .model_base import OPTIONAL, Level, Model, Port, Seed, Settings, TrainSettings, is_class_reference

ALL_NEIGHBOURS = -1
DEFAULT_HEADS = 4
BUILT_IN_NETWORKS = ("gcn", "sage", "gat")


class SamplingSettings(Settings):
    """The settings that decide which batches are drawn."""

    epochs: PositiveInt = 200
    batch_size: PositiveInt = 1000
    neighbours: tuple[int, ...] = Field((3,), description="One number, or one per hop from the seeds out")
    layers: int = Field(1, ge=0, le=64, description="Hidden layers")
    self_loops: bool = False
    seed: Seed = 0
    negatives: Annotated[PositiveInt, OPTIONAL] = Field(1, description="For `link`: random pairs for each edge")

    @property
    def hops(self) -> int:
        return self.layers + 1

    @property
    def fanouts(self) -> tuple[int, ...]:
        """The number of neighbours to draw at each hop."""
        return self.neighbours * self.hops if len(self.neighbours) == 1 else self.neighbours

    @field_validator("neighbours", mode="before")
    @classmethod
    def _as_sequence(cls, value: object) -> object:
        if isinstance(value, str):
            return value.strip("[]").split(",")
        return [value] if isinstance(value, int) else value

    @model_validator(mode="after")
    def _check_fanouts(self) -> SamplingSettings:
        if len(self.fanouts) != self.hops:
            raise ValueError(
                f"neighbours has {len(self.neighbours)} numbers, but layers={self.layers} makes "
                f"{self.hops} hops: give one number, or one per hop"
            )
        if not all(0 < fanout < 2**31 or fanout == ALL_NEIGHBOURS for fanout in self.fanouts):
            raise ValueError(f"neighbours must be positive, or {ALL_NEIGHBOURS} for all of them")
        return self


class TrainingSettings(Settings):
    """The settings of the network and its training loop."""

    hidden: PositiveInt = 16
    learning_rate: float = Field(0.01, gt=0, allow_inf_nan=False)
    weight_decay: float = Field(5e-4, ge=0, allow_inf_nan=False)
    dropout: float = Field(0.5, ge=0, lt=1)
    test_batch_size: PositiveInt = 1000
    validate_every: PositiveInt = Field(1, description="Epochs between validations")
    checkpoint_seconds: float = Field(10, ge=0, description="Time between checkpoints within a pass")
    seed: Seed = 0
    network: Annotated[str, OPTIONAL] = Field("gcn", description="gcn, sage, gat, or the user's own as module:Class")
    network_args: Annotated[dict[str, JsonValue], OPTIONAL] = Field({}, description="For the user's own network")
    heads: Annotated[PositiveInt | None, OPTIONAL] = Field(None, description="Attention heads in a hidden layer")
    embedding_width: Annotated[PositiveInt, OPTIONAL] = Field(64, description="For a graph without features")
    embedding_rate: Annotated[float, OPTIONAL] = Field(0.1, gt=0, allow_inf_nan=False, description="For Adagrad")

    @field_validator("network")
    @classmethod
    def _check_network(cls, network: str) -> str:
        if network.lower() in BUILT_IN_NETWORKS:
            return network.lower()
        if not is_class_reference(network):
            choices = ", ".join(BUILT_IN_NETWORKS)
            raise ValueError(f"unknown network {network!r}. Choose {choices}, or name your own as module:Class.")
        return network

    @model_validator(mode="after")
    def _check_network_settings(self) -> TrainingSettings:
        if self.network == "gat" and self.hidden % (heads := self.heads or DEFAULT_HEADS):
            raise ValueError(f"{heads} heads cannot share {self.hidden} units: make hidden a multiple of heads")
        if self.network_args and self.network in BUILT_IN_NETWORKS:
            raise ValueError(f"{self.network} takes no network_args: remove them, or set network to your module:Class")
        return self


class SampleArgs(SamplingSettings):
    graph: Path = Field(description="The folder of the prepare node")


class PullArgs(StageArgs):
    graph: Path = Field(description="The folder of the prepare node")
    batches: Path = Field(description="The folder of the sample node")


class TrainArgs(TrainingSettings, PullArgs):
    rows: Path = Field(description="The folder of the pull node")
    trainer: Annotated[str | None, OPTIONAL] = Field(None, description="The user's own trainer, as module:Class")


class PoolSettings(SamplingSettings):
    """The settings for streaming batches from the samplers to the workers."""

    window: PositiveInt = Field(8, description="Batches that a sender may be ahead of each worker")
    ip: IPv4Address | None = Field(None, description="Where the workers listen for batches")
    port: Port | None = Field(None, description="The first worker's port. The other workers count up from it")


class GcnSamplerSettings(PoolSettings, PrepareArgs):
    """The `sampler` section of a GCN's model file."""

    shards: int = Field(16, ge=1, le=1024)
    test_batch_size: PositiveInt | None = Field(None, description="Overrides train.test_batch_size")


class GcnTrainSettings(TrainingSettings, TrainSettings):
    """The `train` section of a GCN's model file."""

    cpu: Level = Field("normal", description="For each worker, as are `ram` and `gpu`")
    ram: Level = "normal"
    gpu: Level = "normal"


GcnModel = Model[GcnSamplerSettings, GcnTrainSettings]

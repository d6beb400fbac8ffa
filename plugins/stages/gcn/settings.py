"""The `sampler` and `train` sections of a GCN's model file."""

from __future__ import annotations

from ipaddress import IPv4Address

from pydantic import Field, PositiveInt

from ..arguments import PrepareArgs
from ..models import Level, Model, Port, TrainSettings
from ..settings import SamplingSettings, TrainingSettings


class PoolSettings(SamplingSettings):
    window: PositiveInt = Field(8, description="Batches that a sender may be ahead of each worker")
    ip: IPv4Address | None = Field(None, description="Where the workers listen for batches")
    port: Port | None = Field(None, description="The first worker's. The others count up from it")


class GcnSamplerSettings(PoolSettings, PrepareArgs):
    shards: int = Field(16, ge=1, le=1024)
    test_batch_size: PositiveInt | None = Field(None, description="Takes the place of train.test_batch_size")


class GcnTrainSettings(TrainingSettings, TrainSettings):
    cpu: Level = Field("normal", description="For each worker, as are `ram` and `gpu`")
    ram: Level = "normal"
    gpu: Level = "normal"


GcnModel = Model[GcnSamplerSettings, GcnTrainSettings]

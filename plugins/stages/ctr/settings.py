"""The settings of the `ctr` model. Planning imports this module, so it must not import heavy libraries."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from ..model_base import OPTIONAL, Level, Seed, Settings, TrainSettings


class DataSettings(Settings):
    """Which file holds the clicks, and how its columns are taken."""

    data: str = Field("", description="A CSV file, or a folder that holds one; empty generates data")
    label: str = Field("", description="The column that says whether there was a click; empty finds it")
    columns: tuple[str, ...] = Field((), description="The columns to learn from; empty finds them")
    dense: Annotated[tuple[str, ...], OPTIONAL] = Field((), description="Columns that hold numbers")
    lists: Annotated[tuple[str, ...], OPTIONAL] = Field((), description="Columns that hold several values")
    generated_rows: int = Field(200_000, ge=1000)
    seed: Seed = 0

    @field_validator("columns", "dense", "lists", mode="before")
    @classmethod
    def _as_sequence(cls, value: object) -> object:
        return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class PrepareClicksArgs(DataSettings):
    """The arguments of the `prepare-clicks` stage."""

    like: Annotated[Path | None, OPTIONAL] = Field(
        None, description="The folder of another prepare-clicks node, whose columns and knots are used"
    )


class FeedSettings(DataSettings):
    """The `sampler` section of the model file. Each epoch is divided into passes, with a checkpoint after each."""

    epochs: PositiveInt = 2
    passes_per_epoch: PositiveInt = 3
    batch_size: PositiveInt = 512

    @property
    def passes(self) -> int:
        return self.epochs * self.passes_per_epoch


class ClickSettings(TrainSettings):
    """The `train` section of the model file."""

    factors: int = Field(8, ge=0, description="Numbers per value for interactions; 0 is logistic regression")
    optimiser: Literal["adagrad", "sgd"] = "adagrad"
    learning_rate: float = Field(0.1, gt=0, allow_inf_nan=False)
    shards: int = Field(16, ge=1, le=1024)
    test_batch_size: PositiveInt = 8192
    timeout_s: float = Field(600, gt=0, allow_inf_nan=False, description="The longest wait for another role")
    seed: Seed = 0
    cpu: Level = Field("normal", description="For each worker, as are `ram` and `gpu`")
    ram: Level = "normal"
    gpu: Level = Field("none", description="The standard network is too small to gain from one")

    @property
    def width(self) -> int:
        """The length of an embedding row: one weight, and then the factors."""
        return 1 + self.factors

"""What a user can set for sampling and training. Planning imports this, so it stays light."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from submitter.stage import StageArgs

ALL_NEIGHBOURS = -1

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Scaling = Literal["auto", "rows", "columns", "none"]


class SamplingSettings(StageArgs):
    epochs: PositiveInt = 200
    batch_size: PositiveInt = 1000
    neighbours: tuple[int, ...] = Field((3,), description="One number, or one per hop from the seeds out")
    layers: int = Field(1, ge=0, le=64, description="Hidden layers")
    self_loops: bool = False
    seed: Seed = 0

    @property
    def hops(self) -> int:
        return self.layers + 1

    @property
    def fanouts(self) -> tuple[int, ...]:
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


class TrainingSettings(StageArgs):
    hidden: PositiveInt = 16
    learning_rate: float = Field(0.01, gt=0, allow_inf_nan=False)
    weight_decay: float = Field(5e-4, ge=0, allow_inf_nan=False)
    dropout: float = Field(0.5, ge=0, lt=1)
    test_batch_size: PositiveInt = 1000
    validate_every: PositiveInt = Field(1, description="Epochs between validations")
    checkpoint_seconds: float = Field(10, ge=0, description="Time between checkpoints within a pass")
    seed: Seed = 0

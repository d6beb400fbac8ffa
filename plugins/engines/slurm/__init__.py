"""Slurm."""

from .commands import SlurmEngine

__all__ = ["SlurmEngine"]

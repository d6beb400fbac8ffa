"""HTCondor."""

from .engine import HTCondorEngine

__all__ = ["HTCondorEngine"]

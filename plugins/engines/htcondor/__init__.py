"""HTCondor."""

from .commands import HTCondorEngine

__all__ = ["HTCondorEngine"]

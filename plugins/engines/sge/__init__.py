"""Grid Engine."""

from .commands import GridEngine

__all__ = ["GridEngine"]

"""Grid Engine."""

from .engine import GridEngine

__all__ = ["GridEngine"]

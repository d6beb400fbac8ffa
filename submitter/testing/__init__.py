"""Tools for testing an engine: the conformance suite, and helpers that run pipelines."""

from .bench import TRACE, Bench, SiteUnderTest, after, eventually, states
from .conformance import AWKWARD, EngineConformance

__all__ = ["AWKWARD", "TRACE", "Bench", "EngineConformance", "SiteUnderTest", "after", "eventually", "states"]

"""For an engine's tests: the conformance suite, and the bench that it runs pipelines on."""

from .bench import TRACE, Bench, SiteUnderTest, after, eventually, states
from .conformance import AWKWARD, EngineConformance

__all__ = ["AWKWARD", "TRACE", "Bench", "EngineConformance", "SiteUnderTest", "after", "eventually", "states"]

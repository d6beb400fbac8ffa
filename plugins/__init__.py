"""Engines and stages, each registered by entry point as a third party would register its own."""

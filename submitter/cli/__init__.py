"""The `submit` command. Each command imports what it needs, so that `--help` and `status` start fast."""

from .group import main

__all__ = ["main"]

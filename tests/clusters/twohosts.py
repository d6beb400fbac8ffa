import os

import pytest

from .cluster import Cluster, require


class TwoHosts(Cluster):
    """One folder as two hosts see it, in `a` and `b`, and as its server does, in `store`."""

    def __init__(self, **knobs):
        require("bindfs", script="twohosts.sh")
        if not os.path.exists("/dev/fuse"):
            pytest.skip("two mounts of one folder need /dev/fuse")
        super().__init__("twohosts.sh", **knobs)
        self.a, self.b, self.store = (self.folder / name for name in ("a", "b", "store"))
        self.on_a = [self.script, "on_a", self.folder]
        """The prefix of a command that reaches the paths under `b` through the other mount."""


@pytest.fixture
def two_hosts():
    """Hosts whose caches never expire during a test, so that waiting cures nothing."""
    with TwoHosts(CACHE_S=3600) as hosts:
        yield hosts

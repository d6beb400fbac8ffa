"""The examples' files, against their peers and their pages in the manual."""

import pytest

from tests.helpers import REPOSITORY
from tests.manual import blocks


def size(path):
    """Lines of code, their characters, and their characters without white space."""
    lines = [line for line in (REPOSITORY / path).read_text().splitlines() if line.strip()[:1] not in ("", "#")]
    return len(lines), len("".join(lines)), len("".join("".join(lines).split()))


@pytest.mark.parametrize(
    ("ours", "peer"), [("variants/pipeline.yaml", "Snakefile"), ("sweep/sweep.py", "sweep_submitit.py")]
)
def test_ours_is_no_longer_than_its_peer(ours, peer):
    our_size, peer_size = size(f"examples/{ours}"), size(f"benchmarks/peers/{peer}")
    assert all(mine <= theirs for mine, theirs in zip(our_size, peer_size, strict=True)), (our_size, peer_size)
    page = (REPOSITORY / "docs" / f"example-{ours.partition('/')[0]}.md").read_text()
    for lines, characters, _ in (our_size, peer_size):
        assert f"| {lines} | {characters:,} |" in page


@pytest.mark.parametrize(
    "path",
    ["variants/samples.csv", "variants/pipeline.yaml", "shots/shots.csv", "shots/pipeline.yaml", "sweep/sweep.py"],
)
def test_the_manual_shows_the_file_as_it_is(path):
    page = REPOSITORY / "docs" / f"example-{path.partition('/')[0]}.md"
    assert (REPOSITORY / "examples" / path).read_text() in [block.text for block in blocks(page)]

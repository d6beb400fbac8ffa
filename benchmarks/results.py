"""Measures what it costs to record the tasks' files, and to check them again."""

import json
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .environments import from_debian, ours
from .measuring import US, Comparison, Contender, Goal, Sample, timed

FORMS = {
    "in its own folder": ("{{ chunk.out }}/f", {}),
    "in the node's folder": ("{{ out }}/{{ chunk.index }}", {}),
    "as a declared output": ("made/{{ chunk.index }}", {"outputs": "made/{{ chunk.index }}"}),
}
"""Where a chunk writes its file, and the node's other keys."""


def _project(scratch: Path, form: str, chunks: int) -> Path:
    """Write a pipeline whose chunks each copy a file of 1 KB, and return its folder."""
    folder, (target, keys) = Path(tempfile.mkdtemp(dir=scratch)), FORMS[form]
    (folder / "made").mkdir()
    (folder / "source").write_text("x" * 1024)
    node = {"command": f"cp source {target}", "chunks": chunks, **keys}
    (folder / "pipeline.json").write_text(json.dumps({"nodes": {"many": node}}))
    return folder


def _sizes(folder: Path, chunks: int) -> Sample:
    find = from_debian("find", "findutils")
    places = [path for path in (folder / "made", folder / ".submit/results") if path.exists()]
    sample = timed([find, *places, "-type", "f", "-printf", "%s\n"])
    assert sample.output.split() == ["1024"] * chunks
    return sample._replace(output="")


def _writing(scratch: Path, form: str, chunks: int) -> dict[str, Contender]:
    def submit() -> Sample:
        sample = timed(
            [ours() / "submit", "pipeline.json", "--slots=2"], cwd=(folder := _project(scratch, form, chunks))
        )
        _sizes(folder, chunks)
        return sample

    def make() -> Sample:
        folder, targets = _project(scratch, form, chunks), " ".join(f"made/{chunk}" for chunk in range(chunks))
        (folder / "Makefile").write_text(f"all: {targets}\n{targets}:\n\tcp source $@\n")
        sample = timed([from_debian("make", "make"), "-j2", "--silent", "--no-builtin-rules"], cwd=folder)
        _sizes(folder, chunks)
        return sample

    return {US: submit, "make": make}


def _checking(scratch: Path, form: str, chunks: int) -> dict[str, Contender]:
    @cache
    def finished() -> Path:
        timed([ours() / "submit", "pipeline.json", "--slots=2"], cwd=(folder := _project(scratch, form, chunks)))
        return folder

    def rerun() -> Sample:
        sample = timed([ours() / "submit", "pipeline.json"], cwd=finished())
        assert f"{chunks:,} reused" in sample.output
        return sample

    return {US: rerun, "find": lambda: _sizes(finished(), chunks)}


def measurements(scratch: Path) -> Iterator[Comparison]:
    for form in FORMS:
        work = f"5,000 chunks each write a file {form}"
        yield Comparison(work, _writing(scratch, form, 5000), [Goal("make", at_most=1.4)])
    for form in FORMS:
        work = f"Rerun 100,000 chunks, each with a file {form}"
        yield Comparison(work, _checking(scratch, form, 100_000), [Goal("find", at_most=3)], rounds=7)

"""Real runs of many chunks, made once for all the benchmarks that read one."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from .environments import ours
from .measuring import Contender, Sample, timed

_SCRATCH = TemporaryDirectory(prefix="bench-")


def run_chunks(chunks: int) -> tuple[Path, Sample]:
    """Run this many chunks without reuse, and return the pipeline's folder and the time."""
    folder = Path(_SCRATCH.name, str(chunks))
    folder.mkdir(exist_ok=True)
    (folder / "pipeline.json").write_text(json.dumps({"nodes": {"many": {"command": ["true"], "chunks": chunks}}}))
    sample = timed([ours() / "submit", "pipeline.json", "--force", "--slots=2"], cwd=folder)
    assert f"{chunks:,}/{chunks:,}" in sample.output
    return folder, sample


@cache
def finished(chunks: int) -> Path:
    """Return the folder of a pipeline whose run 1 ran this many chunks."""
    folder = Path(_SCRATCH.name, str(chunks))
    return folder if folder.exists() else run_chunks(chunks)[0]


def status(chunks: int, *, as_json: bool = False, peak: bool = True) -> Contender:
    """A contender that runs `submit status` on a finished run of this many chunks."""

    def once() -> Sample:
        sample = timed([ours() / "submit", "status", "1", *["--json"] * as_json], cwd=finished(chunks), peak=peak)
        if as_json:
            assert len(json.loads(sample.output)["nodes"]["many"]["tasks"]) == chunks
        else:
            assert f"succeeded  {chunks:,}/{chunks:,}" in sample.output
        return sample._replace(output="")

    return once

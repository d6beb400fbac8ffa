"""Plans a sample sheet whose rows are mapped, called by chromosome and joined, as in examples/variants."""

import json
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .environments import from_pypi, ours
from .graphs import SNAKEMAKE_FLAGS
from .measuring import US, Comparison, Contender, Goal, Growth, Sample, timed

ROWS = 10_000
CHROMOSOMES = [f"chr{number}" for number in range(1, 11)]
TASKS_PER_ROW = 1 + len(CHROMOSOMES) + 1

NODES = {
    "index": {"inputs": ["genome.fa"], "command": "cp genome.fa {{ out }}/index"},
    "map": {
        "chunks": {"table": "samples.csv"},
        "inputs": ["{{ item.r1 }}", "{{ item.r2 }}"],
        "command": "cat {{ nodes.index.out }}/index {{ item.r1 }} {{ item.r2 }} > {{ chunk.out }}/reads.bam",
    },
    "call": {
        "chunks": {"each": "map", "matrix": {"chrom": CHROMOSOMES}},
        "command": "echo {{ item.chrom }} < {{ nodes.map.chunk.out }}/reads.bam > {{ chunk.out }}/calls.vcf",
    },
    "join": {
        "chunks": {"group": "call", "by": "sample"},
        "command": "cat {{ nodes.call.outs }}/calls.vcf > {{ chunk.out }}/all.vcf",
        "publish": {"results/{{ item.sample }}.vcf": "all.vcf"},
    },
}
# A dictionary, because looking rows up with pandas, as Snakefiles usually do, would slow it.
RULES = f"""
import csv
samples = {{row["sample"]: row for row in csv.DictReader(open("samples.csv"))}}
rule all:
    input: expand("results/{{sample}}.vcf", sample=samples)
rule index:
    input: "genome.fa"
    output: "index"
    shell: "cp {{input}} {{output}}"
rule map:
    input: "index", lambda wildcards: [samples[wildcards.sample][read] for read in ("r1", "r2")]
    output: "mapped/{{sample}}.bam"
    shell: "cat {{input}} > {{output}}"
rule call:
    input: "mapped/{{sample}}.bam"
    output: "calls/{{sample}}/{{chrom}}.vcf"
    shell: "echo {{wildcards.chrom}} < {{input}} > {{output}}"
rule join:
    input: expand("calls/{{{{sample}}}}/{{chrom}}.vcf", chrom={CHROMOSOMES})
    output: "results/{{sample}}.vcf"
    shell: "cat {{input}} > {{output}}"
"""


def _add_rows(folder: Path, numbers: range) -> None:
    with (folder / "samples.csv").open("a") as sheet:
        for number in numbers:
            reads = [f"reads/S{number}_{end}.fq" for end in (1, 2)]
            for name in reads:
                (folder / name).write_text(name)
            print(f"S{number}", *reads, sep=",", file=sheet)


def _write(scratch: Path, rows: int) -> Path:
    """Write the sheet, its files and both contenders' pipelines into a new folder, and return the folder."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "reads").mkdir()
    (folder / "genome.fa").write_text(">chr1\nACGT\n")
    (folder / "samples.csv").write_text("sample,r1,r2\n")
    (folder / "pipeline.json").write_text(json.dumps({"nodes": NODES}))
    (folder / "Snakefile").write_text(RULES)
    _add_rows(folder, range(rows))
    return folder


_never_run = cache(_write)


@cache
def _finished_but_for_one_row(scratch: Path, rows: int) -> Path:
    folder = _write(scratch, rows)
    timed([ours() / "submit", "pipeline.json", "--slots=2"], cwd=folder)
    assert len(list((folder / "results").iterdir())) == rows
    assert (folder / "results/S0.vcf").read_text().split() == CHROMOSOMES
    _add_rows(folder, range(rows, rows + 1))
    return folder


def _planning(scratch: Path, rows: int) -> Contender:
    def once() -> Sample:
        sample = timed([ours() / "submit", "plan", "pipeline.json"], cwd=_never_run(scratch, rows))
        assert f" {1 + rows * TASKS_PER_ROW:,} tasks" in sample.output
        return sample

    return once


def _planning_again(scratch: Path, rows: int) -> Contender:
    def once() -> Sample:
        sample = timed([ours() / "submit", "plan", "pipeline.json"], cwd=_finished_but_for_one_row(scratch, rows))
        assert re.search(rf"^call +[0-9,]+ +{len(CHROMOSOMES)} +{rows * len(CHROMOSOMES):,} ", sample.output, re.M)
        return sample

    return once


def _dry_run(scratch: Path, rows: int) -> Contender:
    @cache  # It takes minutes, so one run stands for every round.
    def once() -> Sample:
        snakemake = from_pypi("snakemake", "snakemake") / "snakemake"
        sample = timed([snakemake, "--dry-run", *SNAKEMAKE_FLAGS, "--quiet=rules"], cwd=_never_run(scratch, rows))
        assert re.search(rf"^total +{2 + rows * TASKS_PER_ROW}$", sample.output, re.MULTILINE)
        return sample

    return once


def measurements(scratch: Path) -> Iterator[Comparison | Growth]:
    contenders = {US: _planning(scratch, ROWS), "Snakemake": _dry_run(scratch, ROWS)}
    work = f"Plan a sheet of {ROWS:,} rows × {len(CHROMOSOMES)} chromosomes"
    yield Comparison(work, contenders, [Goal("Snakemake", as_fast=50)])
    for work, rows, contender in (
        ("Plan a sheet's rows", ROWS, _planning),
        ("Plan a finished sheet with one more row", ROWS // 10, _planning_again),
    ):
        yield Growth(work, f"{rows:,}", contender(scratch, rows), contender(scratch, 10 * rows))

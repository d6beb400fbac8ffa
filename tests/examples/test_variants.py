import subprocess
import sys

CHROMOSOMES = ("chr1", "chr2", "chr10")


def tasks_of(sample):
    return {f"map@{sample}", *(f"call@{sample}/{name}" for name in CHROMOSOMES), f"join@{sample}"}


def published_variants(example):
    query = ["bcftools", "query", "-f", r"[%SAMPLE]\t%CHROM\t%POS\t%REF\t%ALT\n"]
    files = sorted((example.folder / "results").iterdir())
    return "".join(subprocess.check_output([*query, file], text=True) for file in files).splitlines()


def test_planted_variants_are_found_and_a_new_row_runs_alone(example):
    example.copy("variants", "bwa", "samtools", "bcftools")
    subprocess.run([sys.executable, "make_data.py"], cwd=example.folder, check=True)
    planted = example.lines("planted.tsv")
    assert [line.split()[:2] for line in planted[::2]] == [[sample, name] for sample in "ABC" for name in CHROMOSOMES]

    assert example.submit() == {"index", *tasks_of("A"), *tasks_of("B")}
    assert published_variants(example) == planted[:12]

    # Above the other rows, so that their chunk numbers change.
    example.edit("samples.csv", "\nA,", "\nC,reads/C_1.fq,reads/C_2.fq\nA,")
    assert example.submit() == tasks_of("C")
    assert published_variants(example) == planted
    assert list((example.folder / ".submit").rglob("reads.bam")) == []

    example.edit("samples.csv", "B,reads/B_1.fq,reads/B_2.fq\n", "")
    assert example.submit() == set()
    assert published_variants(example) == planted[:6] + planted[12:]

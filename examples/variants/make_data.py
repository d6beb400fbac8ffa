"""Writes a random genome, read pairs of the samples A, B and C, and the list of the variants planted in them."""

import random
from pathlib import Path

CHROMOSOME_LENGTH, FRAGMENT_LENGTH, READ_LENGTH, PAIRS_EVERY = 3000, 300, 100, 10
COMPLEMENT = str.maketrans("ACGT", "TGCA")

rng = random.Random(0)
genome = {name: "".join(rng.choices("ACGT", k=CHROMOSOME_LENGTH)) for name in ("chr1", "chr2", "chr10")}
Path("genome.fa").write_text("".join(f">{name}\n{bases}\n" for name, bases in genome.items()))
Path("reads").mkdir(exist_ok=True)

planted = []
for sample in "ABC":
    forward, backward = [], []
    for name, reference in genome.items():
        bases = list(reference)
        for index in sorted(rng.sample(range(FRAGMENT_LENGTH, CHROMOSOME_LENGTH - FRAGMENT_LENGTH, 50), 2)):
            bases[index] = rng.choice([base for base in "ACGT" if base != reference[index]])
            planted.append(f"{sample}\t{name}\t{index + 1}\t{reference[index]}\t{bases[index]}\n")
        for start in range(0, CHROMOSOME_LENGTH - FRAGMENT_LENGTH, PAIRS_EVERY):
            fragment = "".join(bases[start : start + FRAGMENT_LENGTH - rng.randrange(40)])
            for reads, strand in ((forward, fragment), (backward, fragment.translate(COMPLEMENT)[::-1])):
                reads.append(f"@{name}_{start}\n{strand[:READ_LENGTH]}\n+\n{'I' * READ_LENGTH}\n")
    Path(f"reads/{sample}_1.fq").write_text("".join(forward))
    Path(f"reads/{sample}_2.fq").write_text("".join(backward))
Path("planted.tsv").write_text("".join(planted))

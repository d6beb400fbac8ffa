# Runs `graph.json`, with one Slurm job for each task.
import json

with open("graph.json") as file:
    parents = json.load(file)

rule all:
    input: expand("made/{name}", name=parents)

rule task:
    input: lambda w: expand("made/{name}", name=parents[w.name])
    output: "made/{name}"
    resources: mem_mb=100, runtime=60, slurm_partition="main"
    shell: "bash task.sh {wildcards.name}"

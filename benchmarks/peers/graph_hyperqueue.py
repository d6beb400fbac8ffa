"""Runs `graph.json` on a HyperQueue server and one worker with all of a Slurm job's CPUs, inside that job."""

import json
import os
from graphlib import TopologicalSorter
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

parents = json.loads(Path("graph.json").read_text())
job, tasks = Job(default_workdir="."), {}
for name in TopologicalSorter(parents).static_order():
    needs = [tasks[parent] for parent in parents[name]]
    tasks[name] = job.program(["bash", "task.sh", name], deps=needs, stdout=None, stderr=None)
cluster = LocalCluster(os.path.abspath("server"), WorkerConfig(cores=int(os.environ["SLURM_CPUS_ON_NODE"])))
client = cluster.client()
os._exit(0 if client.wait_for_jobs([client.submit(job)]) else 1)

"""Runs `graph.json` on HyperQueue, with a server and a worker of two cores. It runs in HyperQueue's environment."""

import json
import os
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

job, tasks = Job(default_workdir="."), {}
for name, needs in json.loads(Path("graph.json").read_text()).items():
    tasks[name] = job.program(["touch", f"made/{name}"], deps=[tasks[need] for need in needs], stdout=None, stderr=None)
cluster = LocalCluster(os.path.abspath("server"), WorkerConfig(cores=2))
client = cluster.client()
succeeded = client.wait_for_jobs([client.submit(job)])
# Exit at once, so that HyperQueue's shutdown is not timed.
os._exit(0 if succeeded else 1)

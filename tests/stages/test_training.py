"""`submit train` from end to end."""

import csv
import json
import os
import re
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from submitter.testing import eventually
from submitter_plugins.stages.table import Table
from tests.clusters.cluster import free_ports
from tests.helpers import REPOSITORY, processes_in
from tests.stages.running import run_example

pytestmark = pytest.mark.slow

TWO_OF_EACH = ("--set", "server_num=2", "--set", "worker_num=2", "--set", "sender_num=2")
RANKS = [f"{role}.{rank}" for role in ("sampler", "server", "worker") for rank in range(2)]
PAUSING_TRAINER = """
import os, signal
from submitter_plugins.stages.gcn.trainer import Trainer

class Pausing(Trainer):
    def fit(self, current):
        for record in super().fit(current):
            yield record
            if record.epoch == 3 and os.environ.get("PAUSE_IN_ATTEMPT") == os.environ["SUBMIT_ATTEMPT"]:
                open("paused", "w").close()
                signal.pause()
"""
PYG_NETWORK = """
import torch
from torch_geometric.nn import GraphConv

class Net(torch.nn.Module):
    def __init__(self, in_channels, hidden_channels, out_channels):
        super().__init__()
        self.first = GraphConv(in_channels, hidden_channels, aggr="mean")
        self.second = GraphConv(hidden_channels, out_channels, aggr="mean")

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)
"""
PAUSING = ("--set", "trainer=own:Pausing", "--set", "epochs=30", "--set", "checkpoint_seconds=0", "--log-dir", "logs")


@pytest.fixture
def project(project):
    project.write("model.yaml", (REPOSITORY / "examples/gnn/model.yaml").read_text())
    project.write("own.py", PAUSING_TRAINER)
    return project


@pytest.fixture
def cora(shared_data):
    """Half the example's epochs, to save time."""
    return ("--set", f"data={shared_data('cora')}", "--set", "epochs=100", "--set", "validate_every=5")


def train(project, *arguments):
    """The output folder."""
    status = project.json("train", "--model", "model.yaml", "--wait", *arguments)
    assert list(status["nodes"])[-1] == "train"
    return Path(status["nodes"]["train"]["out"])


def accuracy(out):
    return json.loads((out / "metrics.json").read_text())["test_accuracy"]


def curve(out):
    with (out / "learning_curve.csv").open() as file:
        return np.array([list(map(float, row.values())) for row in csv.DictReader(file)])


def start_and_pause(project, monkeypatch, *arguments):
    monkeypatch.setenv("PAUSE_IN_ATTEMPT", "1")
    process = project.start("train", "--model", "model.yaml", "--json", *PAUSING, *arguments)
    eventually(lambda: (project.folder / "paused").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def kill(project, name):
    """The process that writes this rank's log."""
    log = os.path.realpath(project.folder / "logs" / f"{name}.log")
    pids = [int(line.split()[0]) for line in processes_in(project.folder)]
    (pid,) = [pid for pid in pids if os.path.realpath(f"/proc/{pid}/fd/1") == log]
    os.kill(pid, signal.SIGKILL)


def test_cora_in_one_process(project, cora):
    assert accuracy(train(project, *cora)) >= 0.805
    assert project.json("status", "model.yaml")["state"] == "succeeded"


@pytest.mark.parametrize("engine", ["LocalCluster", "LocalMPI"])
def test_cora_with_two_of_each_role(project, cora, engine):
    port = free_ports(4)
    out = train(project, "--engine", engine, *cora, *TWO_OF_EACH, "--start-port", port, "--log-dir", "logs")
    assert accuracy(out) >= 0.805
    logs = {path.stem: path.read_text() for path in (project.folder / "logs").iterdir()}
    assert sorted(logs) == RANKS
    assert all(f"127.0.0.1:{port + index}" in logs[name] for index, name in enumerate(RANKS[2:]))
    assert all("sent 100 batches" in logs[name] for name in RANKS[:2])
    assert processes_in(project.folder) == []


@pytest.mark.cluster
def test_cora_on_two_slurm_hosts(project, cora, slurm):
    project.write("site.yaml", "engine: slurm\nworker_num: 2\nhosts: 2\noptions: {poll_s: 0.5}")
    assert accuracy(train(project, "--engine", "site.yaml", *cora)) >= 0.805
    assert len(set(re.findall(r"worker\.\d on (\w+)", project.latest().log("train")))) == 2


@pytest.mark.parametrize(
    "engine", ["Single", "LocalCluster", "LocalMPI", pytest.param("site.yaml", marks=pytest.mark.cluster)]
)
def test_a_pyg_model_trains_on_every_engine_and_predict_gives_its_metric(project, request, engine):
    """Where there are roles it is a sweep of one variant, because they must then write to their chunk's folder."""
    if engine == "site.yaml":
        request.getfixturevalue("slurm")
        project.write("site.yaml", "engine: slurm\noptions: {poll_s: 0.5}")
    project.write("mine.py", PYG_NETWORK)
    network = "train: {network: 'mine:Net'}" if engine == "Single" else "matrix: {network: ['mine:Net']}"
    project.write("model.yaml", f"model: gcn\nsampler: {{epochs: 15}}\n{network}")
    out = train(project, "--engine", engine)
    (row,) = project.json("results", "train")["rows"]
    assert row["test_accuracy"] > 0.6
    if engine in ("Single", "site.yaml"):
        project.cli("predict", "--trained", ".submit/latest/train", "--out", "all.csv", "--engine", engine, "--wait")
        with (project.folder / "all.csv").open() as file:
            tested = [node for node in csv.DictReader(file) if node["split"] == "test"]
        assert np.mean([node["prediction"] == node["label"] for node in tested]) == pytest.approx(row["test_accuracy"])
    else:
        assert [file.parent.parent for file in out.rglob("model.npz")] == [out]


def test_workers_with_unequal_batch_counts_learn_what_one_process_does(project):
    """4,097 seeds in batches of 1,024: the second step has one seed, and three workers have no batch for it."""
    random, nodes = np.random.default_rng(0), 4_200
    splits = ["train"] * 4_097 + ["val"] * 3 + ["test"] * 100  # one worker has nothing to validate
    project.write("data/labels.csv", "node,label,split\n" + "".join(f"{n},{n % 3},{s}\n" for n, s in enumerate(splits)))
    np.savetxt(project.folder / "data/edges.csv", random.integers(nodes, size=(9_000, 2)), "%d", ",")
    np.save(project.folder / "data/features.npy", random.normal(size=(nodes, 8)))
    # With no random draws, four batches of 1,024 make the same step as one of 4,096.
    settings = [f"--set={setting}" for setting in ("data=data", "epochs=3", "neighbours=-1", "dropout=0")]
    together = train(project, *settings, "--set=batch_size=1024", "--engine=LocalCluster", "--worker-num=4")
    alone = train(project, *settings, "--set=batch_size=4096")
    np.testing.assert_allclose(curve(together), curve(alone), rtol=1e-4)


@pytest.mark.parametrize(
    ("engine", "victim"),
    [
        ("LocalCluster", "server.0"),
        ("LocalCluster", "sampler.0"),
        ("LocalCluster", "worker.0"),
        ("LocalMPI", "server.0"),
    ],
)
def test_killing_a_role_ends_the_run_and_leaves_nothing(project, monkeypatch, engine, victim):
    process = start_and_pause(project, monkeypatch, "--engine", engine)
    ports = {
        connection.laddr.port
        for line in processes_in(project.folder)
        for connection in psutil.Process(int(line.split()[0])).net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    kill(project, victim)
    process.communicate()
    assert process.returncode == 1
    assert f"the role {victim} " in project.cli("status").stdout
    assert processes_in(project.folder) == []
    assert len(ports) >= 2
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_hydras_notice_of_an_exit_ends_no_rank(project, monkeypatch):
    process = start_and_pause(project, monkeypatch, "--engine", "LocalMPI")
    lines = (line for line in processes_in(project.folder) if "mpi_keeper" in line and " -n " not in line)
    statuses = [Path(f"/proc/{line.split()[0]}/status").read_text() for line in lines]
    masks = [re.findall(r"Sig(?:Ign|Cgt):\s+(\w+)", status) for status in statuses]
    handled = [(int(ignored, 16) | int(caught, 16)) >> (signal.SIGUSR1 - 1) & 1 for ignored, caught in masks]
    process.terminate()
    process.communicate()
    assert handled == [1] * 6


def test_a_retry_resumes_and_ends_as_the_staged_form_does(project, monkeypatch, tmp_path):
    process = start_and_pause(project, monkeypatch, "--engine", "LocalCluster", "--set", "retries=1")
    kill(project, "server.0")
    node = json.loads(process.communicate()[0])["nodes"]["train"]
    assert (node["state"], node["tasks"][0]["attempts"]) == ("succeeded", 2)
    assert "resuming from the checkpoint after epoch 3" in (project.folder / "logs/worker.0.log").read_text()
    run_example(tmp_path / "staged", epochs=30, batch_size=70)
    np.testing.assert_allclose(curve(Path(node["out"])), curve(tmp_path / "staged/train"), rtol=1e-4)


def test_embeddings_for_links_are_learned_on_the_servers_and_resumed_from_there(project, monkeypatch):
    settings = [f"--set={setting}" for setting in ("task=link", "features=none", "batch_size=2000", "retries=1")]
    process = start_and_pause(project, monkeypatch, "--engine=LocalCluster", *TWO_OF_EACH, *settings, "--set=epochs=4")
    kill(project, "server.1")
    out = Path(json.loads(process.communicate()[0])["nodes"]["train"]["out"])
    assert "resuming from the checkpoint after epoch 3" in (project.folder / "logs/worker.1.log").read_text()
    assert len(Table.load(out / "checkpoint-embeddings/4")) == 3_000
    losses = curve(out)[:, 1]
    assert losses[3] < losses[2] < losses[0]


def test_an_error_under_mpi_names_its_role(project):
    project.write("own.py", "class Mine: ...\n1 / 0")
    done = project.cli("train", "--model", "model.yaml", "--engine", "LocalMPI", "--set", "trainer=own:Mine", code=1)
    assert "the role worker.0 failed: ZeroDivisionError" in done.stdout + done.stderr
    assert processes_in(project.folder) == []

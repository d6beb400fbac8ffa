import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest

from submitter import InputError, SubmitError
from submitter.testing import eventually
from submitter_plugins.stages.probe import mpi, ping_echo
from submitter_plugins.stages.probe.arguments import ProbeArgs
from submitter_plugins.stages.probe.report import Endpoint, placement_warnings
from submitter_plugins.stages.probe.timing import MIN_ITERATIONS, measure
from tests.helpers import processes_in

SIZES = [0, 1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000]
QUICK = ("probe", "--budget", 0.2)
ADDRESSES = ("192.0.2.1", "192.0.2.2")


class Link:
    """One way takes a millisecond, and a microsecond more for each 100 bytes."""

    now = 0.0

    def round_trip(self, payload):
        self.now += 2 * (1e-3 + payload.size * 1e-8)
        return payload.copy()


def test_figures_and_repeat_counts_on_a_known_link():
    link = Link()
    rows = measure(link.round_trip, 9, clock=lambda: link.now)
    assert [row.bytes for row in rows] == SIZES
    assert [row.median_us for row in rows] == pytest.approx([1000 + size / 100 for size in SIZES])
    assert (rows[-1].megabytes_per_s, rows[-1].megabits_per_s) == pytest.approx((99.01, 792.08), abs=0.01)
    assert rows[0].iterations == pytest.approx(450, abs=1)
    assert rows[-1].iterations == MIN_ITERATIONS
    assert link.now == pytest.approx(9, rel=0.1)


@pytest.mark.parametrize("fault", ["corrupt", "short", "stale"])
def test_a_wrong_echo_fails(fault):
    first = {}

    def round_trip(payload):
        if payload.size != 100:
            return payload
        faulty = {"corrupt": payload ^ 1, "short": payload[:-1], "stale": first.setdefault("echo", payload.copy())}
        return faulty[fault]

    with pytest.raises(SubmitError, match="message of 100 bytes differs"):
        measure(round_trip, 0.001)


def test_two_real_hosts_give_no_warning():
    ping, echo = (Endpoint(role="", host=f"host{n}", address=ADDRESSES[n], pid=1) for n in (0, 1))
    assert placement_warnings(ping, echo) == []


def test_missing_mpi_is_a_warning_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(mpi, "why_unavailable", lambda: "there is no mpiexec")
    assert ping_echo.usable_transports(ProbeArgs()) == ({"zeromq"}, ["MPI was not measured: there is no mpiexec"])
    with pytest.raises(InputError, match="no mpiexec"):
        ping_echo.usable_transports(ProbeArgs(transports=["mpi"]))


def check_measurements(report, transports):
    assert [each["transport"] for each in report["measurements"]] == transports
    for each in report["measurements"]:
        assert [row["bytes"] for row in each["rows"]] == SIZES
        assert all(0 < row["median_us"] <= row["p99_us"] for row in each["rows"])


def test_both_transports_on_one_host(project):
    project.write("tempfile.py", "raise SystemExit('a file of the user was imported')")
    done = project.cli(*QUICK, "--json", "--work", "state")
    report = json.loads(done.stdout)
    check_measurements(report, ["zeromq", "mpi"])
    assert report["same_host"]
    assert "warning: both ends ran on the same host" in done.stderr
    assert done.stderr.count("one machine") == 1
    plot = Path(report["plot"])
    assert plot.is_relative_to(project.folder / "state")
    assert len(ElementTree.parse(plot).findall(".//{*}polyline")) == 6
    assert json.loads(plot.with_suffix(".json").read_text())["measurements"] == report["measurements"]
    eventually(lambda: not processes_in(project.folder), "the peer to end")


def test_the_table_is_measured_afresh_each_time(project):
    first, second = (project.cli(*QUICK, "--transport", name).stdout.splitlines() for name in ("tcp", "zeromq"))
    assert [line.split()[0] for line in first[:3]] == ["role", "ping", "echo"]
    assert " ".join(first[5].split()) == "bytes iterations median us p99 us MB/s Mb/s"
    assert [line.split()[0] for line in first[6:15]] == [f"{size:,}" for size in SIZES]
    assert first[1:3] != second[1:3]


@pytest.mark.parametrize(
    "flag", [("--budget", "0"), ("--budget", "nan"), ("--echo-wrapper", "'"), ("--engine", "absent.yaml")]
)
def test_bad_flags(project, flag):
    complaint = project.cli("probe", *flag, code=2).stderr
    assert flag[0] in complaint or flag[1] in complaint


def test_a_peer_that_cannot_start_is_named(project):
    assert "echo" in project.cli(*QUICK, "--echo-wrapper", "false", code=1).stderr


@pytest.fixture
def namespaces():
    """Wrappers that enter two networks, which reach each other and nothing else."""
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("ip, unshare or nsenter is not installed")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("this system does not allow network namespaces")
    with ExitStack() as stack:
        # Each lasts until its holder's input closes, so even a killed test leaves nothing.
        hold = ["unshare", "--net", "sh", "-c", "echo; read _"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(hold, **pipes)) for _ in ADDRESSES]
        assert all(holder.stdout.readline() for holder in holders)
        wrappers = [f"nsenter --net=/proc/{holder.pid}/ns/net" for holder in holders]
        commands = [f"{wrappers[0]} ip link add name left type veth peer name right netns {holders[1].pid}"]
        for wrapper, link, address in zip(wrappers, ("left", "right"), ADDRESSES, strict=True):
            steps = (f"address add {address}/24 dev {link}", f"link set dev {link} up", "link set dev lo up")
            commands += [f"{wrapper} ip {step}" for step in steps]
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield wrappers


def test_between_two_network_namespaces(project, namespaces):
    report = project.json(*QUICK, "--ping-wrapper", namespaces[0], "--echo-wrapper", namespaces[1])
    check_measurements(report, ["zeromq", "mpi"])
    assert tuple(end["address"] for end in report["layout"]) == ADDRESSES
    assert f"at {ADDRESSES[1]}:" in report["measurements"][0]["route"]
    assert "same host" in report["warnings"][0]


def test_a_peer_without_a_route_is_named_with_its_address(project, namespaces):
    subprocess.run(f"{namespaces[0]} ip address flush dev left".split(), check=True)
    done = project.cli(*QUICK, "--ping-wrapper", namespaces[0], "--echo-wrapper", namespaces[1], code=1)
    assert f"cannot reach echo.0 at {ADDRESSES[1]}:" in done.stderr


@pytest.mark.cluster
@pytest.mark.slow
def test_across_two_slurm_hosts(project, slurm):
    report = project.json(*QUICK, "--engine", "slurm")
    check_measurements(report, ["zeromq", "mpi"])
    assert len({end["host"] for end in report["layout"]}) == 2
    assert not report["same_host"]
    # The test cluster's hosts are one machine, and the probe is not fooled.
    assert "have one address" in report["warnings"][0]
    eventually(lambda: not slurm.queue(), "the job to end")

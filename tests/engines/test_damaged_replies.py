"""Each engine reads replies that the test clusters once gave, abridged, with one piece of damage."""

import json
import re
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter.engine import Reply, Resources, RunFolder, SchedulerError, SchedulerUnreachable, Seen, run_command
from submitter_plugins.engines import htcondor, sge, slurm
from submitter_plugins.engines.slurm import rest_replies
from submitter_plugins.engines.slurm.rest import SlurmRestEngine
from submitter_plugins.engines.slurm.rest_client import Client, RestReply
from tests.seeded import seeded

RUN = "1-abcdef"
REPLIES = {path.name: path.read_text() for path in Path(__file__).with_name("replies").iterdir()}
REPLIES |= {"2.ends": "0 0\n", "3.dropped": "3\n"}
ENGINES = {
    slurm.SlurmEngine: ("squeue.txt", "sinfo.txt", "scontrol.txt"),
    SlurmRestEngine: ("jobs.json", "ping.json", "nodes.json", "partitions.json"),
    sge.GridEngine: ("qstat-r.txt", "qstat-F.txt", "qconf-sc.txt", "qconf-sconf.txt"),
    htcondor.HTCondorEngine: ("condor_q.txt", "condor_status.txt", "condor_config_val.txt", "2.ends", "3.dropped"),
}
"""The reply that lists the queue comes first."""

# None of it is a plausible value: nothing can tell one job id from another.
GARBAGE = ["x", "ERROR", "²", "\0", "\ufffd", "\n", "|", "\t", "<", '"', "...", "1.2.3", "1e999", "9" * 30, "9" * 5000]
GARBAGE += [
    "0-99999999999",
    "0-99999," * 999 + "1",
    "99999-3",
    "1-9:0",
    "n[0-99999][0-99999]",
    "[" * 5000,
    "<job_info" * 5000,
]
WRONG_TYPES = [*GARBAGE, ["x"], [["x"]], {"x": 1}, {"set": True, "number": "x"}, True, -1, 1e300, 10**30]


@st.composite
def damaged_text(draw, text):
    words = re.findall(r"[\w/]+|\W", text)
    at, garbage = draw(st.sampled_from(range(len(words)))), draw(st.sampled_from(GARBAGE))
    before, word, rest = "".join(words[:at]), words[at], "".join(words[at + 1 :])
    # A reply that stops exactly at the end of a line is whole, for all that its text shows.
    cut = [] if before[-1:] in ("", "\n") else [before]
    return draw(st.sampled_from([before + garbage + rest, before + garbage + word + rest, *cut]))


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


@st.composite
def damaged_json(draw, text):
    body = json.loads(text)
    *path, key = draw(st.sampled_from(list(places(body))))
    reduce(getitem, path, body)[key] = draw(st.sampled_from(WRONG_TYPES))
    return json.dumps(body)


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Returns what an engine makes of the queue and of the site, with some replies exchanged."""
    output = {}
    folder = RunFolder(str(tmp_path))
    Path(folder.jobs).mkdir()

    def command(argv, **_):
        names = [f"{argv[0]}{word}.txt" for word in ("", *argv[1:])]
        return Reply(argv, 0, next((output[name] for name in names if name in output), ""), "")

    def exchange(_client, _method, address, *_):
        return SimpleNamespace(status_code=200, content=output[f"{Path(address).name}.json"].encode())

    def ask(engine_class, exchanged):
        output.update(REPLIES | exchanged)
        for name in ("2.graph", "2.ends", "3.dropped"):
            Path(folder.jobs, name).write_text(output[name])
        options = {"url": "http://127.0.0.1:1", "api_version": "v0.0.38"} if engine_class is SlurmRestEngine else {}
        engine = engine_class(options)
        return engine.query(RUN, folder), engine.site()

    for plugin in (slurm, sge, htcondor):
        monkeypatch.setattr(plugin.engine, "run_command", command)
    monkeypatch.setattr(Client, "_send", exchange)
    monkeypatch.setenv("SLURM_JWT", "e30.eyJzdW4iOiJyb290In0.signature")
    return ask


def live(rows):
    return {(row.job, row.id, index) for row in rows if row.phase not in ("ended", "parked") for index in row.elements}


@pytest.mark.parametrize(
    ("engine", "name"),
    [pytest.param(engine, name, id=name) for engine, names in ENGINES.items() for name in names],
)
def test_damage_is_reported_or_harmless(ask, engine, name):
    is_queue, text = name == ENGINES[engine][0], REPLIES[name]
    rows, site = ask(engine, {})
    assert {job for job, _, _ in live(rows)} >= {3, 4, 5}
    assert site.suitable(Resources())

    @seeded(200 if is_queue else 30)
    @given(damaged_text(text) | damaged_json(text) if name.endswith(".json") else damaged_text(text))
    def check(damaged):
        try:
            seen, told = ask(engine, {name: damaged})
        except SchedulerError as error:
            assert len(str(error)) < 12_000
            return
        assert live(seen) >= live(rows)
        assert sum(len(row.elements) for row in seen) <= 200_000
        assert told.most_elements > 0
        assert told.why_unsuitable(Resources(features=["a"], exclude_hosts=["b*"]))

    check()


def id_from_rest(text):
    with suppress(SchedulerUnreachable):
        return RestReply("POST", 200, json.loads(text), []).read(rest_replies.accepted_id)


@pytest.mark.parametrize(
    ("read_id", "damaged"),
    [
        (lambda text: (slurm.replies.accepted_id(text) or [None])[0], damaged_text("17;test\n")),
        (sge.replies.accepted_id, damaged_text("17\n")),
        (htcondor.replies.accepted_cluster, damaged_text("Submitting job(s).\n1 job(s) submitted to cluster 17.\n")),
        (id_from_rest, damaged_json('{"errors": [], "job_id": 17, "result": {"job_id": 17}}')),
    ],
    ids=["sbatch", "qsub", "condor_submit", "slurmrestd"],
)
@seeded(50)
@given(data=st.data())
def test_damage_never_gives_another_id(read_id, damaged, data):
    assert read_id(data.draw(damaged)) in ("17", None)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_error_shows_the_reply(ask, engine):
    name = ENGINES[engine][0]
    with pytest.raises(SchedulerUnreachable, match="down for maintenance"):
        ask(engine, {name: f"down for maintenance\n{REPLIES[name][:30]}"})


@pytest.mark.parametrize("text", ["", "0", "3-1", "1-9:0", "1-100001", "1-60000,1-60000", "1_0", " 1", "1-..."])
def test_impossible_lists_of_elements(text):
    with pytest.raises(ValueError):
        Seen.parse_elements(text, first=1)


def test_a_command_that_never_stops_printing_is_ended(monkeypatch):
    monkeypatch.setattr("submitter.engine.subprocesses.MAX_OUTPUT_MB", 1)
    with pytest.raises(SchedulerUnreachable, match="printed over 1 MB"):
        run_command(["sh", "-c", "while :; do printf %9999s; done"], env={"PATH": "/bin"}, timeout_s=60)

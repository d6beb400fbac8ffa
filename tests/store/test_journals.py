import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import Pipeline, Run
from submitter.cli.tables import status_table
from submitter.store.driver import Activity
from submitter.store.journal import Attempt, JournalReader, JournalWriter
from submitter.store.layout import RunFolder
from submitter.store.run_state import RunState
from submitter.store.status import Status
from tests.seeded import seeded

attempts = st.builds(
    Attempt,
    st.integers(1, 9),
    host=st.text(),
    started=st.just(1.5),
    ended=st.just(2.5),
    reason=st.none() | st.just("exit"),
    detail=st.text(),
    peak_mb=st.just(1),
    cpu_s=st.none(),
)


@seeded(100)
@given(st.lists(attempts, max_size=5), st.lists(st.integers(0, 700)), st.integers(0, 9))
def test_a_journal_that_shows_bit_by_bit_gives_each_end_once(tmp_path_factory, written, cuts, zeros):
    folder = tmp_path_factory.mktemp("journal")
    writer = JournalWriter.claim(str(folder / "whole"), {"restart": "0"}, sync=False)
    for chunk, attempt in enumerate(written):
        writer.write(0, chunk, Attempt(*attempt[:8]))
        writer.write(0, chunk, attempt)
    writer.close()
    whole, reader, read = (folder / "whole").read_bytes(), JournalReader(str(folder / "seen")), []
    for cut in (*sorted(cuts), len(whole)):
        (folder / "seen").write_bytes(whole[:cut] + bytes(zeros))
        read += [attempt for _, _, attempt in reader.read() if attempt.ended]
    assert (read, reader.header, reader.end) == (written, {"restart": "0"}, "finished")


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    nodes = {"a": {"command": "test {{ chunk.index }} != 2", "chunks": 4}, "b": {"command": "true", "needs_each": "a"}}
    Pipeline.from_dict({"nodes": nodes}, folder=folder).submit(slots=1).wait()
    (journal,) = (folder / ".submit/runs/1/journals").iterdir()
    return folder, journal, journal.read_bytes().splitlines(keepends=True)


values = st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | st.text(max_size=2) | st.just([]) | st.just({})


@seeded(100)
@given(st.data())
def test_a_damaged_line_costs_no_other_lines_result(failed_run, data):
    folder, journal, lines = failed_run
    at = data.draw(st.integers(0, len(lines) - 1))
    row = json.loads(lines[at])
    if isinstance(row, list) and data.draw(st.booleans()):
        row[data.draw(st.integers(0, len(row) - 1))] = data.draw(values)
        damage = json.dumps(row).encode()
    else:
        damage = lines[at][: data.draw(st.integers(0, 60))].rstrip() + data.draw(st.binary() | st.just(b"[" * 9999))
    journal.write_bytes(b"".join([*lines[:at], damage.replace(b"\0", b"") + b"\n", *lines[at + 1 :]]))
    run = Run.open(folder)
    status = run.status()
    assert status.counts["succeeded"] in (5, 6, 7)
    assert sum(len(node["tasks"]) for node in status.to_json()["nodes"].values()) == 8
    assert "failed" in str(status_table(status)) and "failed" in run.explain()


def test_a_fan_out_that_starts_between_two_readings(project):
    listing = {"command": "seq 3 > {{ out }}/items"}
    project.pipeline({"a": listing, "b": {"command": "true", "chunks": {"from": "{{ nodes.a.out }}/items"}}})
    project.run()
    folder = RunFolder.numbered(str(project.folder / ".submit"), 1)
    ledger = shutil.move(folder.ledger, project.folder / "ledger")
    state = RunState.load(folder)
    assert Status(state, Activity(driven=True)).nodes["b"].total is None
    shutil.move(ledger, folder.ledger)
    state.refresh()
    assert len(state.nodes[1].results) == 3

"""Runs that share an unfinished node take turns at it."""

import pytest

from submitter import InputError, Pipeline
from submitter.testing import TRACE, after, eventually

# `prepare` fails once if there is a file named `broken`.
NODES = {
    "prepare": {
        "command": f"{TRACE}; {after('gate')}; rm broken && exit 1; echo data | tee data > {{{{ out }}}}/data",
        "outputs": ["data"],
    },
    "split": {"command": TRACE + "; cp {{ nodes.prepare.out }}/data {{ chunk.out }}", "chunks": 2},
    "train": {
        "command": "echo $(cat {{ nodes.split.chunk.out }}/data) $RATE >> trained; test ! -e bad-$RATE",
        "env": {"RATE": "{{ params.rate }}"},
        "needs_each": ["split"],
    },
}
ONCE = ["prepare.0", "split.0", "split.1"]


@pytest.fixture
def submit(project):
    pipeline = Pipeline.load(project.pipeline(NODES, params={"rate": 1}, defaults={"resources": {"memory": "100M"}}))
    runs = []

    def submit(rate, **options):
        runs.append(pipeline.submit(params={"rate": rate}, **options))
        if len(runs) == 1 and not options.get("paused"):
            eventually(project.lines, "the first run's prepare to start")
        return runs[-1]

    yield submit
    for run in runs:
        run.cancel()


def trained(*rates):
    return sorted(f"data {rate}" for rate in rates for _ in range(2))


def test_later_runs_reuse_what_the_first_is_making(project, submit):
    runs = [submit(rate) for rate in (1, 2, 3)]
    assert f"waits for run {runs[0].id}" in runs[1].explain("prepare")
    assert runs[0].id in runs[1].status().notes[0]
    project.write("gate", "")
    assert [run.wait().state for run in runs] == ["succeeded"] * 3
    assert project.take_trace() == ONCE
    assert sorted(project.lines("trained")) == trained(1, 2, 3)
    assert [submit(rate).wait().state for rate in (1, 2, 3)] == ["succeeded"] * 3
    assert (project.lines(), len(project.lines("trained"))) == ([], 6)


@pytest.mark.parametrize("end", ["failed", "cancelled"])
def test_the_next_run_does_what_the_first_left_undone(project, submit, end):
    runs = [submit(rate) for rate in (1, 2, 3)]
    runs[0].cancel() if end == "cancelled" else project.write("broken", "")
    project.write("gate", "")
    assert [run.wait().state for run in runs] == [end, "succeeded", "succeeded"]
    assert project.take_trace() == ["prepare.0", *ONCE]
    assert sorted(project.lines("trained")) == trained(2, 3)
    with pytest.raises(InputError, match="taken over"):
        runs[0].resume()


def test_a_run_that_is_only_waited_for_can_be_resumed(project, submit):
    project.write("gate", "")
    failing = project.write("bad-1", "")
    first, second = submit(1, paused=True), submit(2)
    first.resume()
    assert [first.wait().state, second.wait().state] == ["failed", "succeeded"]
    failing.unlink()
    first.resume(warn=lambda _: None)
    assert first.wait().state == "succeeded"
    assert project.take_trace() == ONCE


def test_a_repeat_or_a_redo_of_live_work_is_refused(submit):
    first = submit(1)
    for rate, options in ((1, {}), (2, {"redo": ["prepare"]})):
        with pytest.raises(InputError, match=f"run {first.id} is running"):
            submit(rate, **options)


def test_a_folder_does_not_change_while_an_earlier_run_reads_it(project):
    nodes = {
        "make": {"command": "touch {{ chunk.out }}/file", "chunks": {"items": "{{ params.items }}"}},
        "count": {"command": f"{TRACE}; {after('gate')}; ls {{{{ nodes.make.out }}}} | wc -l >> counts"},
    }
    pipeline = Pipeline.load(project.pipeline(nodes, params={"items": ["a", "b"]}))
    first = pipeline.submit()
    eventually(project.lines)
    second = pipeline.submit(params={"items": ["c"]})
    with pytest.raises(TimeoutError):
        second.wait(timeout=1)
    project.write("gate", "")
    assert [first.wait().state, second.wait().state] == ["succeeded"] * 2
    assert project.lines("counts") == ["2", "1"]


def test_a_turn_that_would_empty_the_first_runs_folder_is_refused(project):
    nodes = {
        "make": {"command": "touch {{ out }}/{{ chunk.item }}", "chunks": {"items": "{{ params.items }}"}},
        "count": {"command": "ls {{ nodes.make.out }}"},
    }
    pipeline = Pipeline.load(project.pipeline(nodes, params={"items": ["a", "b"]}))
    first = pipeline.submit(paused=True)
    with pytest.raises(InputError, match=f"run {first.id} is paused, and uses the node 'make'"):
        pipeline.submit(params={"items": ["c"]})


@pytest.mark.cluster
@pytest.mark.parametrize(("first_ends", "bundle"), [("succeeded", False), ("failed", False), ("cancelled", True)])
def test_runs_take_turns_on_slurm_with_no_process_of_their_own(project, slurm, submit, first_ends, bundle):
    engine = project.write("site.yaml", "engine: slurm\noptions: {poll_s: 0.5, grace_s: 1}")
    runs = [submit(rate, engine=engine, bundle=bundle) for rate in (1, 2)]
    if first_ends == "cancelled":
        runs[0].cancel()
    elif first_ends == "failed":
        project.write("broken", "")
    project.write("gate", "")
    slurm.wait_until_empty()  # and not `wait`, which could carry a run on
    assert [run.status().state for run in runs] == [first_ends, "succeeded"]
    assert project.take_trace() == ["prepare.0"] * (first_ends != "succeeded") + ONCE

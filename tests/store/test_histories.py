"""Random histories, and a small test for each fault that those with a sample sheet have found."""

import json
import os
import signal

import pytest

from submitter import InputError, Pipeline, Run
from tests.store import histories, sheet_histories

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_every_success_leaves_the_files_of_a_run_from_nothing(tmp_path, seed):
    assert "succeeded" in histories.play(seed, tmp_path)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_so_does_every_success_with_a_sample_sheet(tmp_path, seed):
    assert "succeeded" in sheet_histories.play(seed, tmp_path)[-1]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("play", "seed", "bundle"),
    [
        (histories.play, 3, False),
        (sheet_histories.play, 4, False),
        (sheet_histories.play, 5, False),
        (sheet_histories.play, 6, True),
    ],
)
def test_so_does_a_history_on_slurm(slurm, tmp_path, play, seed, bundle):
    settings = {"engine": "slurm", "options": slurm.site().options, "bundle": bundle}
    (profile := tmp_path / "profile.json").write_text(json.dumps(settings))
    assert "succeeded" in play(seed, tmp_path, profile)[-1]


TRACE = "echo $SUBMIT_NODE.${SUBMIT_ITEM:-} >> trace"
MAY_FAIL = "[ ! -e fail.$SUBMIT_NODE.${SUBMIT_ITEM:-} ]"
WRITE = f"{TRACE}; echo x > {{{{ chunk.out }}}}/f; {MAY_FAIL}"


def rows(names, **fields):
    return {"table": [{"name": name, **fields} for name in names]}


def written_table(names, label="1", **keys):
    """A node `a` whose table is written by a task, so that it is deferred."""
    lines = " ".join(f"{name},{label}" for name in names)
    return {
        "sheet": {"command": f"printf '%s\\n' name,label {lines} > {{{{ out }}}}/t.csv; {MAY_FAIL}"},
        "a": {"command": WRITE, "chunks": {"table": "{{ nodes.sheet.out }}/t.csv"}, **keys},
    }


def in_folder(status, node):
    return sorted(name.partition("-")[0] for name in os.listdir(status.nodes[node].out))


def kill_while_deciding(project, nodes):
    """Start a run that changes the folders of its deferred nodes, and dies before the ledger says so."""
    sheet = nodes["sheet"]["command"]
    nodes["sheet"]["command"] = f"{sheet}; kill -STOP {histories.DRIVER}; echo {histories.DRIVER} > frozen"
    run = Pipeline.load(project.pipeline(nodes)).submit(attach=True)
    os.kill(sheet_histories.frozen_driver(project.folder, run, "sheet", ""), signal.SIGKILL)
    sheet_histories.decide_and_die(project.folder, run)


def test_spare_results_outlast_a_deferred_node_that_has_nothing_to_do(ran):
    ran(written_table("xy"))
    assert ran(written_table("x")) + ran(written_table("x", label="2")) + ran(written_table("xy")) == []


def test_a_spare_result_that_a_killed_run_restored_is_set_aside_again(ran, project):
    ran(written_table("xy"))
    ran(written_table("x"))
    kill_while_deciding(project, written_table("yx"))
    assert (ran(written_table("x")), in_folder(ran.status, "a")) == ([], ["x"])
    assert ran(written_table("xy")) == []


def test_a_run_that_is_killed_while_it_decides_publishes_nothing_for_good(ran, project):
    publish = {"results/{{ item.label }}": "f"}
    ran(written_table("x", publish=publish))
    kill_while_deciding(project, written_table("x", label="2", publish=publish))
    assert (ran(written_table("x", label="3", publish=publish)), os.listdir(project.folder / "results")) == ([], ["3"])


def test_a_deferred_run_is_not_resumed_after_a_later_one_has_reused_its_node(ran, project):
    ran(written_table("xy"))
    fault = project.write("fail.sheet.", "")
    ran(written_table("x"), "failed")
    stopped = ran.status.run
    fault.unlink()
    project.write("t.csv", "name\nx\ny")
    assert ran({"a": {"command": WRITE, "chunks": {"table": "t.csv"}}}) == []
    with pytest.raises(InputError, match="has since taken over 'a'"):
        Run.open(stopped, work=project.folder / ".submit").resume(attach=True)


def gathered(**keys):
    return {
        "first": {"command": WRITE, "chunks": rows("xy"), **keys},
        "a": {"command": WRITE, "chunks": {"each": "first"}, "allow_failures": 1},
        "all": {"command": f"{TRACE}; ls {{{{ nodes.a.outs }}}}"},
    }


def test_a_gather_is_not_redone_for_a_failure_that_a_stopped_run_did_not_get_to(ran, project):
    project.write("fail.a.y", "")
    ran(gathered())
    Pipeline.load(project.folder / "pipeline.json").submit(paused=True).cancel()
    assert ran(gathered()) == ["a.y"]


def test_nor_because_a_node_further_up_is_temporary(ran, project):
    project.write("fail.a.y", "")
    ran(gathered(temporary=True))
    assert ran(gathered(temporary=True)) == ["a.y", "first.y"]


def test_what_a_removed_row_half_wrote_two_runs_ago_is_removed(ran, project):
    project.write("fail.a.y", "")
    ran(nodes := {"a": {"command": WRITE, "chunks": rows("xy")}}, "failed")
    ran(nodes, to=["a@x"])
    ran({"a": {"command": WRITE, "chunks": rows("x")}})
    assert in_folder(ran.status, "a") == ["x"]


def test_a_row_can_be_removed_after_making_its_temporary_files_again_has_failed(ran, project):
    ran(nodes := gathered(temporary=True))
    project.write("fail.first.y", "")
    ran(nodes, "failed", redo=["a@y"])
    assert ran(gathered(temporary=True, chunks=rows("x"))) == ["all."]


def test_a_half_written_frame_does_not_become_a_file_of_the_whole_node(ran, project):
    loop = "for f in {{ batch.items }}; do echo $f >> trace; echo x > {{ out }}/$f; [ ! -e fail.$f ]; done"

    def nodes(frames):
        return {
            "a": {"command": loop, "chunks": {"frames": frames}, "batch": 2, "outputs": "{{ out }}/{{ item.frame }}"},
            "all": {"command": "ls {{ nodes.a.out }}"},
        }

    project.write("fail.3", "")
    ran(nodes("1-3"), "failed")
    ran(nodes("1-3"), to=["a@1"], redo=["a@1"])
    assert (ran(nodes("1-2")), in_folder(ran.status, "a")) == ([], ["1", "2"])


def frames_elsewhere(ok, **keys):
    table = [{"name": "x", "ok": "1"}, {"name": "y", "ok": ok}]
    a = {"command": "mkdir -p frames; echo x > frames/{{ item.name }}", "outputs": "frames/{{ item.name }}"}
    return {
        "a": {**a, "chunks": {"table": table}, "when": "[ {{ item.ok }} = 1 ]", **keys},
        "all": {"command": "ls frames >> trace", "needs": "a"},
    }


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_dependent_does_not_find_the_earlier_outputs_of_a_skipped_chunk(ran, project, is_edited):
    ran(frames_elsewhere("1"))
    if is_edited:
        project.write("frames/y", "edited")
    assert ran(frames_elsewhere("0")) == ["x"]
    assert [path.read_text() for path in project.folder.glob(".submit/edited/**/y")] == ["edited"] * is_edited


def test_unless_they_are_to_be_kept(ran):
    ran(frames_elsewhere("1", keep_outputs=True))
    assert ran(frames_elsewhere("0", keep_outputs=True)) == ["x", "y"]


def test_cancelling_a_stopped_run_leaves_a_later_runs_outputs(ran, project):
    nodes = frames_elsewhere("1", allow_failures=1)
    nodes["a"]["command"] += "; [ {{ item.name }} = x ]"
    nodes["all"]["command"] = histories.kill_command(is_local=True)
    (stopped := Pipeline.load(project.pipeline(nodes)).submit(attach=True)).wait()
    ran(frames_elsewhere("1", env={"OTHER": "key"}))
    # A further submission notes who wrote the outputs.
    project.run("--redo", "all")
    stopped.cancel()
    assert sorted(os.listdir(project.folder / "frames")) == ["x", "y"]


def test_to_neither_makes_nor_publishes_the_temporary_files_of_other_items(ran, project):
    nodes = gathered(temporary=True, publish={"results/{{ item.name }}": "f"})
    ran(nodes)
    (project.folder / "results/y").unlink()
    assert ran(nodes, to=["a@x"], redo=["a@x"]) == ["a.x", "first.x"]
    assert (ran(nodes), sorted(os.listdir(project.folder / "results"))) == (["all.", "first.y"], ["x", "y"])


@pytest.mark.parametrize(("change", "options"), [({"when": False}, {}), ({"env": {"A": "1"}}, {"to": ["a@x"]})])
def test_clean_takes_neither_a_skip_nor_a_few_items_for_a_nodes_last_success(ran, project, change, options):
    ran({"a": (node := {"command": WRITE, "chunks": rows("xy")})})
    ran({"a": node | change}, **options)
    project.cli("clean", "--yes")
    assert ran({"a": node}) == []

"""`batch` and `order: preview`."""

import pytest

from submitter.planning.chunks import in_preview_order
from tests.helpers import task_states

RANGE = "echo {{ batch.first }}-{{ batch.last }}x{{ batch.step }} >> trace"


def renderer(frames="1-10", folder="{{ out }}", die="true", **keys):
    """Like Blender with "overwrite" off, it passes over a frame whose file is there."""
    frame = f"[ ! -e {folder}/$f ] || continue; echo half > {folder}/$f; {die}; echo whole > {folder}/$f"
    command = f"{RANGE}; echo log; for f in {{{{ batch.items }}}}; do {frame}; done"
    return {
        "chunks": {"frames": frames},
        "batch": 4,
        "command": command,
        "outputs": folder + "/{{ item.frame }}",
        **keys,
    }


@pytest.mark.parametrize(
    ("frames", "expected"),
    [("1-10", ["1-4x1", "5-8x1", "9-10x1"]), ("1-9x2", ["1-7x2", "9-9x1"]), ("1-3,7,8,5", ["1-3x1", "5-5x1", "7-8x1"])],
)
def test_a_batch_is_exactly_its_range(project, frames, expected):
    project.pipeline({"render": renderer(frames)})
    project.run()
    assert project.take_trace() == expected


def test_redoing_two_frames_runs_only_those(project):
    project.pipeline(
        {"render": renderer(), "after": {"chunks": {"each": "render"}, "command": "echo $SUBMIT_ITEM >> trace"}}
    )
    project.run()
    assert project.cli("logs", "render@1-4").stdout.count("log\n") == 1
    assert "for f in '5' '6' '7' '8'" in project.json("why", ".submit/latest/render/6")["argv"][5]
    for selector, expected in (("render@4-5", ["4", "4-5x1", "5"]), ("render@3,7", ["3", "3-3x1", "7", "7-7x1"])):
        project.take_trace()
        project.run("--redo", selector)
        assert project.take_trace() == expected


@pytest.mark.parametrize("folder", ["{{ out }}", "."])
@pytest.mark.parametrize(("death", "finished"), [("exit 1", 2), ("kill -9 $$", 2), ("kill -9 $PPID", 0), ("exit 0", 2)])
def test_a_half_written_frame_is_never_trusted(project, folder, death, finished):
    project.pipeline({"render": renderer("1-4", folder, f"[ $f != 3 -o -e mended ] || {{ {death}; exit 1; }}")})
    status = project.run(code=1)
    assert task_states(status)["render"] == ["succeeded"] * finished + ["failed"] * (4 - finished)
    project.write("mended", "")
    project.cli("resume")
    assert project.lines() == ["1-4x1", f"{finished + 1}-4x1"]
    base = status["nodes"]["render"]["out"] if folder != "." else "."
    assert [project.lines(f"{base}/{frame}") for frame in range(1, 5)] == [["whole"]] * 4


def test_an_empty_file_that_claims_a_frame_is_not_a_finished_frame(project):
    command = "cd {{ out }}; touch {{ batch.items }}; echo whole > 1; echo half > 2; exit 1"
    project.pipeline({"render": renderer("1-4") | {"command": command}})
    assert task_states(project.run(code=1))["render"] == ["succeeded", "failed", "failed", "failed"]


def test_frames_that_are_cut_from_the_range_and_stay_on_disk_get_a_warning(project):
    for frames in ("1-4", "1-3"):
        file = project.pipeline({"render": renderer(frames, "."), "movie": {"command": "true", "needs": "render"}})
        assert ("render no longer has the chunks that wrote 4." in project.cli(file).stderr) == (frames == "1-3")


def test_batches_do_not_cross_shots_and_part_at_a_skipped_frame(project):
    chunks = {"table": [{"shot": "a", "range": "1-2"}, {"shot": "b", "range": "3-6"}], "frames": "{{ item.range }}"}
    project.pipeline({"render": {"chunks": chunks, "batch": 9, "command": RANGE, "when": "[ {{ item.frame }} != 4 ]"}})
    project.run()
    assert project.take_trace() == ["1-2x1", "3-3x1", "5-6x1"]


def test_a_batch_has_the_time_of_all_its_chunks(project):
    project.pipeline({"a": {"chunks": 2, "batch": 2, "command": "sleep 600", "resources": {"time": "1s"}}})
    tasks = project.run(code=1)["nodes"]["a"]["tasks"]
    assert {task["detail"] for task in tasks} == {"it ran for longer than its limit of 2 s"}


@pytest.mark.parametrize("count", range(40))
def test_preview_order_has_each_entry_once(count):
    assert sorted(in_preview_order(range(count))) == list(range(count))


@pytest.mark.parametrize(("batch", "expected"), [(1, [1, 9, 5, 3, 7, 2, 4, 6, 8]), (2, [1, 9, 5, 3, 7])])
def test_preview_starts_with_the_ends_and_the_middle(project, batch, expected):
    node = {
        "chunks": {"frames": "1-9"},
        "order": "preview",
        "batch": batch,
        "command": "echo {{ batch.first }} >> trace",
    }
    project.pipeline({"a": node})
    project.run("--slots", 1)
    assert list(map(int, project.lines())) == expected

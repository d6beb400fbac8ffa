"""Chunks with fields: what they give a command, and exactly what runs again after each kind of edit."""

import pytest

from submitter import InputError, Pipeline
from tests.helpers import task_states

NOTE = "echo $SUBMIT_NODE@$SUBMIT_ITEM >> trace"
NODES = {
    "map": {
        "chunks": {"table": "samples.csv", "key": "sample"},
        "inputs": ["{{ item.r1 }}", "{{ item.r2 }}"],
        "command": NOTE + "; cat {{ item.r1 }} > {{ chunk.out }}/f",
    },
    "call": {
        "chunks": {"each": "map", "matrix": {"chrom": ["c2", "c10"]}},
        "command": NOTE + "; echo $(< {{ nodes.map.chunk.out }}/f).{{ item.chrom }} > {{ chunk.out }}/f",
    },
    "join": {
        "chunks": {"group": "call", "by": "sample"},
        "command": NOTE + "; cat {{ nodes.call.outs }}/f > {{ chunk.out }}/f",
        "publish": {"results/{{ item.sample }}.txt": "f"},
    },
}


def tasks_of(*samples):
    return sorted(t for s in samples for t in (f"map@{s}", f"call@{s}/c2", f"call@{s}/c10", f"join@{s}"))


def sheet(project, samples, note=""):
    project.write("samples.csv", "sample,r1,r2,note\n" + "".join(f"{s},{s}.fq,,{note}\n" for s in samples))


@pytest.fixture(params=["the user's file", "written by a task"])
def study(request, project):
    nodes = NODES
    if request.param == "written by a task":
        chunks = {"table": "{{ nodes.sheet.out }}/samples.csv", "key": "sample"}
        maker = {"command": "cp samples.csv {{ out }}", "inputs": "samples.csv"}
        nodes = {"sheet": maker, **NODES, "map": {**NODES["map"], "chunks": chunks}}
    project.pipeline(nodes)
    for sample in "ABC":
        project.write(f"{sample}.fq", sample.lower())
    sheet(project, "AB")
    project.run()
    assert project.take_trace() == tasks_of("A", "B")
    return project


def test_adding_reordering_and_removing_rows_runs_only_what_they_touch(study):
    assert study.lines("results/B.txt") == ["b.c2", "b.c10"]
    for samples, expected in (("CAB", tasks_of("C")), ("BCA", []), ("A", []), ("AB", [])):
        sheet(study, samples)
        study.run()
        assert study.take_trace() == expected
        assert sorted(path.stem for path in (study.folder / "results").iterdir()) == sorted(samples)


def test_editing_one_samples_file_runs_only_that_sample(study):
    study.write("B.fq", "new")
    assert "the input B.fq changed" in study.json("plan", "pipeline.json")["nodes"][-3]["why"]
    study.run()
    assert (study.take_trace(), study.lines("results/B.txt")) == (tasks_of("B"), ["new.c2", "new.c10"])


def test_a_field_that_no_command_uses_runs_nothing(study):
    sheet(study, "AB", note="checked")
    status = study.run()
    assert study.take_trace() == []
    assert status["nodes"]["join"]["tasks"][0]["fields"] == {"sample": "A", "r1": "A.fq", "r2": "", "note": "checked"}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("map@B", tasks_of("B")),
        ("call@chrom=c2", ["call@A/c2", "call@B/c2", "join@A", "join@B"]),
        ("call@A", ["call@A/c10", "call@A/c2", "join@A"]),
        ("call@sample=B,chrom=c10", ["call@B/c10", "join@B"]),
        ("call:1", ["call@A/c10", "join@A"]),
    ],
)
def test_redo_takes_items(study, selector, expected):
    study.run("--redo", selector)
    assert study.take_trace() == expected


def test_to_takes_items(project):
    project.pipeline(NODES)
    sheet(project, "AB")
    for sample in "AB":
        project.write(f"{sample}.fq", sample)
    assert task_states(project.run("--to", "join@B"))["map"] == ["skipped", "succeeded"]
    assert project.take_trace() == tasks_of("B")
    project.run()
    assert project.take_trace() == tasks_of("A")


def test_a_changed_field_is_named_and_text_stays_text(project):
    node = {"chunks": {"table": "t.tsv"}, "command": "printf '%s\\n' {{ item.value }} >> trace"}
    project.pipeline({"a": node})
    project.write("t.tsv", "ID\tValue\n007\t1e5\nb\t$(touch x); 'y' *\n")
    assert [task["item"] for task in project.run()["nodes"]["a"]["tasks"]] == ["007", "b"]
    assert project.take_trace() == ["$(touch x); 'y' *", "1e5"]
    project.write("t.tsv", "id;value\n007;2e5\nb;\"$(touch x); 'y' *\"\n")
    assert "for the item 007, the field value changed from 1e5 to 2e5" in project.cli("pipeline.json").stderr
    assert project.take_trace() == ["2e5"]


def test_a_table_that_a_prerequisite_declares_is_read_after_it(project):
    nodes = {
        "sheet": {"command": "printf 'id\\n{{ params.id }}\\n' > t.csv", "outputs": "t.csv"},
        "row": {"chunks": {"table": "t.csv"}, "needs": "sheet", "command": NOTE},
    }
    project.pipeline(nodes, params={"id": "a"})
    project.run()
    project.run("--set", "id=b")
    assert project.lines() == ["row@a", "row@b"]


def test_a_bad_table_from_a_task_fails_the_node_with_its_line(project):
    nodes = {
        "sheet": {"command": "printf 'id\\na\\na\\n' > {{ out }}/t.csv"},
        "row": {"chunks": {"table": "{{ nodes.sheet.out }}/t.csv"}, "command": NOTE},
        "last": {"chunks": {"each": "row"}, "command": NOTE},
    }
    project.pipeline(nodes)
    status = project.run(code=1)["nodes"]
    assert "line 3: the key 'a' is given twice" in status["row"]["error"]
    assert status["last"]["state"] == "blocked"


def test_outs_are_words_in_chunk_order(project):
    files = "{{ nodes.a.outs }}/f"
    nodes = {
        "a": {"chunks": {"frames": "9-11"}, "command": "echo {{ item.frame }} > {{ chunk.out }}/f"},
        "none": {"chunks": 0, "command": "touch {{ chunk.out }}/f"},
        "shell": {"command": "n=f; echo $(cat {{ nodes.a.outs }}/$n* {{ nodes.none.outs }}/f)>shell"},
        "joined": {"command": f"set -- I={files}; echo $# ${{1:0:3}} > joined"},
        "list": {"command": ["sh", "-c", 'cat "$@" | xargs > list', "sh", files]},
        "file": {"command": 'while read -r d; do cat "$d/f"; done < {{ nodes.a.outs_file }} | xargs > file'},
    }
    project.pipeline(nodes)
    project.run()
    assert [project.lines(name)[0] for name in ("shell", "list", "file", "joined")] == [*["9 10 11"] * 3, "3 I=/"]


def test_a_chunk_can_name_the_folder_that_its_partner_was_made_from(project):
    nodes = {
        "a": {"chunks": ["x", "y"], "command": "echo {{ chunk.item }} > {{ chunk.out }}/f"},
        "b": {"chunks": {"each": "a", "matrix": {"n": [1, 2]}}, "command": "true"},
        "c": {"chunks": {"each": "b"}, "command": "echo {{ chunk.item }} $(< {{ nodes.a.chunk.out }}/f) >> trace"},
    }
    project.pipeline(nodes)
    project.run()
    assert project.take_trace() == ["x/1 x", "x/2 x", "y/1 y", "y/2 y"]


def test_resources_follow_the_item_and_an_empty_field_leaves_the_level(project):
    rows = [{"id": "a", "gb": 2, "cores": 2}, {"id": "b", "gb": None, "cores": 1}]
    resources = {"memory": "{{ item.gb }}G", "slots": "{{ item.cores }}"}
    project.pipeline({"n": {"chunks": {"table": rows}, "resources": resources, "command": "true"}})
    tasks = project.run("--slots", 2)["nodes"]["n"]["tasks"]
    assert [(task["memory_mb"], task["slots"]) for task in tasks] == [(2048, 2), (1024, 1)]
    script = project.cli("pipeline.json", "--dry-run", "--force", "--engine", "slurm").stdout
    assert (script.count("--mem=2048M"), script.count("--mem=1024M"), script.count("--cpus-per-task=2")) == (1, 1, 1)


def test_needs_each_between_unlike_items_points_to_each(project):
    project.pipeline(
        {"a": {"command": "true", "chunks": [0, 2]}, "b": {"command": "true", "chunks": [2, 0], "needs_each": "a"}}
    )
    assert (
        "b@2 waits for a@0. To pair them by item, write `chunks: {each: a}`"
        in project.cli("plan", "pipeline.json").stderr
    )


def test_a_value_that_leads_a_commands_path_out_of_its_folder_is_pointed_out(project):
    project.pipeline({"a": {"chunks": {"matrix": {"x": ["../up"]}}, "command": "ls data/{{ item.x }}"}})
    assert "the value '../up' of {{ item.x }}" in project.cli("plan", "pipeline.json").stderr


TABLE, FOLDERS = {"table": "t.csv"}, {"command": "touch {{ chunk.out }}/f", "chunks": {"matrix": {"k": [1, 2]}}}
UP = {"matrix": {"x": ["../up"]}}


@pytest.mark.parametrize(
    ("node", "text", "message"),
    [
        ({"chunks": TABLE}, "id,x\na,1\nb,2\na,3\n", "t.csv: line 4: the key 'a' is given twice, here and in line 2"),
        ({"chunks": TABLE}, "id,x\n,1\n", "t.csv: line 2: the key column 'id' is empty"),
        ({"chunks": TABLE}, "id,x\na,1\nb\n", "t.csv: line 3"),
        ({"chunks": {**TABLE, "key": "name"}}, "id\na\n", "t.csv: line 1: there is no column 'name'"),
        ({"chunks": TABLE, "command": "cat {{ item.read }}"}, "id,reads\na,b\n", "Did you mean 'reads'?"),
        ({"chunks": TABLE, "inputs": "{{ item.x }}"}, "id,x\na,lost\n", "of the item 'a'"),
        ({"chunks": {**TABLE, "frames": "{{ item.x }}"}}, "id,x\na,9-1\n", "for the item 'a', '9-1' holds no frames"),
        ({"chunks": TABLE, "resources": {"memory": "{{ item.x }}"}}, "id,x\na,4\n", "for the memory of the item 'a'"),
        ({"chunks": {"table": [{"a": 1}, {"b": 1}]}}, "", "only one of rows 1 and 2 has the column 'a'"),
        ({"chunks": {"matrix": {k: list(range(99)) for k in "abcde"}}}, "", "over the limit of 1,000,000"),
        ({"chunks": {"matrix": {"k": [1, "1"]}}}, "", "the matrix has '1' twice"),
        ({"chunks": {"each": "up", "matrix": {"k": [3]}}}, "", "already have a field 'k'"),
        ({"chunks": {"each": "pu"}}, "", "unknown node 'pu'"),
        ({"chunks": {"group": "up"}}, "", "`group` and `by` go together"),
        ({"chunks": {"group": "up", "by": "j"}}, "", "no field 'j'"),
        ({"chunks": ["a"], "command": "echo {{ item.x }}"}, "", "no field 'x'"),
        ({"command": "cat {{ nodes.up.chunk.out }}"}, "", "waits for no single chunk of 'up'"),
        ({"chunks": {"group": "up", "by": "k"}, "command": "ls {{ nodes.up.chunk.out }}"}, "", "several chunks"),
        ({"command": "ls {{ nodes.flat.outs }}"}, "", "'flat' has no chunk folders"),
        *(
            ({"command": line.replace("@", "{{ nodes.up.outs }}")}, "", "stands for several words")
            for line in ('ls "@"', "ls '@'", "x=@", "cat < @/f", "cat >@/f", "ls @@", "ls `ls @`", "cat <<E\n@\nE")
        ),
        ({"env": {"X": "{{ nodes.up.outs }}"}}, "", "is several words"),
        ({"chunks": UP, "outputs": "res/{{ item.x }}"}, "", "would lead a path out of its folder"),
        ({"chunks": UP, "command": "touch {{ out }}/{{ item.x }}"}, "", "would lead a path out of its folder"),
        ({"chunks": UP, "publish": {"res/{{ item.x }}": "f"}}, "", "would lead a path out of its folder"),
        ({"chunks": {"matrix": {"x": [""]}}, "publish": {"{{ item.x }}/f": "f"}}, "", "would lead a path out"),
        ({"command": "echo {{ batch.first }}"}, "", "Add `batch: N`"),
        (
            {"chunks": {"frames": "1-4"}, "batch": 2, "command": "echo {{ item.frame }}"},
            "",
            "cannot use {{ item.frame }}",
        ),
        ({"allow_failures": "200%"}, "", "is not a number of chunks"),
        ({"checkpoint": {"signal": "KILL"}}, "", "is not a signal"),
        ({"checkpoint": {"before": "2h"}, "resources": {"time": "1h"}}, "", "leaves no time to work"),
        ({"checkpoint": True, "batch": 2}, "", "cannot have both"),
    ],
)
def test_bad_input_is_refused_with_its_cause(project, node, text, message):
    project.write("t.csv", text)
    file = project.pipeline({"up": FOLDERS, "flat": {"command": "true"}, "a": {"command": "true", **node}})
    with pytest.raises(InputError) as refusal:
        Pipeline.load(file).plan()
    assert message in str(refusal.value)
    assert refusal.value.file
    assert refusal.value.remedy


@pytest.mark.parametrize("keys", [{}, {"outputs": "{{ out }}/{{ item.name }}"}])
def test_a_gather_does_not_find_the_file_that_a_row_wrote_under_its_old_name(project, keys):
    write = {"chunks": {"table": "s.csv"}, "command": "echo {{ item.id }} > {{ out }}/{{ item.name }}", **keys}
    project.pipeline({"write": write, "all": {"command": "cat {{ nodes.write.out }}/* > all"}})
    for name in "bcd":
        project.write("s.csv", f"id,name\nA,a\nB,{name}\n")
        project.run()
        assert project.lines("all") == ["A", "B"]


def test_a_row_that_is_gone_leaves_no_empty_folder(project):
    command = "echo {{ item.id }} >> trace; mkdir {{ out }}/{{ item.id }}; touch {{ out }}/{{ item.id }}/f"
    write = {"chunks": {"table": "s.csv"}, "command": command, "outputs": "{{ out }}/{{ item.id }}/f"}
    project.pipeline({"write": write, "all": {"command": "ls {{ nodes.write.out }} > all"}})
    for rows, runs in (("AB", "AB"), ("AC", "C"), ("A", ""), ("AB", "")):
        project.write("s.csv", "\n".join(["id", *rows]))
        project.run()
        assert (project.lines("all"), project.take_trace()) == (list(rows), list(runs))


@pytest.mark.parametrize("keys", [{"outputs": "{{ out }}/{{ item.name }}"}, {"publish": {"r/{{ item.name }}": "f"}}])
def test_two_rows_that_write_one_path_are_refused(project, keys):
    rows = [{"id": "A", "name": "a"}, {"id": "B", "name": "a"}]
    file = project.pipeline({"a": {"chunks": {"table": rows}, "command": "touch {{ chunk.out }}/f", **keys}})
    assert "the item 'A' and the item 'B' have the same {{ item.name }}" in project.cli(file, code=2).stderr


def test_a_group_without_a_name_is_refused(project):
    nodes = {
        "a": {"chunks": {"table": [{"id": "A", "family": ""}]}, "command": "true"},
        "b": {"chunks": {"group": "a", "by": "family"}, "command": "true"},
    }
    assert "the item 'A' of 'a' has no value for family" in project.cli(project.pipeline(nodes), code=2).stderr


def test_a_node_waits_for_all_of_the_partner_that_writes_its_table(project):
    nodes = {
        "a": {"chunks": 2, "command": "printf 'id\\nx\\ny\\n' > {{ out }}/{{ chunk.index }}.csv; : {{ chunk.out }}"},
        "b": {
            "chunks": {"table": "{{ nodes.a.out }}/1.csv"},
            "needs_each": "a",
            "command": "echo {{ item.id }} >> trace; : {{ nodes.a.outs }}",
        },
    }
    project.pipeline(nodes)
    project.run()
    assert project.take_trace() == ["x", "y"]

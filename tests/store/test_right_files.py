"""A run that succeeds leaves the files that a run from nothing would have left, and does no needless work for it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from submitter import InputError, Pipeline, Run
from submitter.store import records
from submitter.testing import TRACE, after, eventually

ITEM = "echo $SUBMIT_NODE.$SUBMIT_ITEM >> trace"
MODEL = {"a": {"command": f"{TRACE}; echo {{{{ params.x }}}} > model.txt", "outputs": "model.txt"}}
X = {"params": {"x": 1}}


def movie(frames="1-3", folder="{{ chunk.out }}", **render):
    gathered = "{{ nodes.render.out }}/" + ("*/*" if "chunk" in folder else "*")
    return {
        "render": {
            "command": f"{ITEM}; echo {{{{ chunk.item }}}} > {folder}/{{{{ chunk.item }}}}.txt",
            "chunks": {"frames": frames},
            **render,
        },
        "movie": {"command": f"{ITEM}; cat {gathered} | tee {{{{ out }}}}/movie > seen"},
    }


def latest(project, pattern):
    return sorted((project.folder / ".submit/latest").glob(pattern))


def touch(path):
    os.utime(path, ns=(0, os.stat(path).st_mtime_ns + 1_500_000_000))


@pytest.mark.parametrize("folder", ["{{ chunk.out }}", "{{ out }}"])
def test_what_a_purge_has_removed_is_made_again(ran, project, folder):
    ran(movie(folder=folder))
    subprocess.run(["find", project.folder / ".submit/results", "-type", "f", "-delete"], check=True)
    assert ran(movie("1-4", folder)) == ["movie.", *(f"render.{frame}" for frame in "1234")]
    assert project.lines("seen") == list("1234")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("9\n"), lambda path: path.write_text("")])
@pytest.mark.parametrize(
    ("nodes", "redone"),
    [
        (movie(), "2"),
        (movie(folder="{{ out }}", outputs="{{ out }}/{{ chunk.item }}.txt"), "2"),
        (movie(folder="{{ out }}"), "123"),
    ],
    ids=["own folder", "declared", "shared"],
)
def test_a_damaged_file_redoes_its_chunk_where_that_is_known(ran, project, nodes, redone, damage):
    ran(nodes)
    damage(latest(project, "render/**/2.txt")[0])
    assert (ran(nodes), project.lines("seen")) == (["movie.", *(f"render.{frame}" for frame in redone)], list("123"))
    assert ran(nodes) == []


@pytest.mark.parametrize("folder", ["{{ chunk.out }}", "{{ out }}"])
@pytest.mark.parametrize("removal", ["rm -r {{ nodes.render.out }}", "find {{ nodes.render.out }} -name 2.txt -delete"])
def test_a_dependent_does_not_start_on_damaged_results(ran, project, folder, removal):
    nodes = movie(folder=folder)
    nodes |= {
        "purge": {"command": f"[ -e once ] || {removal}; touch once"},
        "movie": {**nodes["movie"], "needs": "purge"},
    }
    assert "movie." not in ran(nodes, "failed")
    (failure,) = ran.status.failures()
    assert (failure.reason, "a result of render, is missing" in failure.detail) == ("changed_input", True)
    with pytest.raises(InputError, match="has been removed"):
        project.latest().resume()
    assert ("render.2" in ran(nodes), project.lines("seen")) == (True, list("123"))


@pytest.mark.parametrize("folder", ["{{ chunk.out }}", "{{ out }}"])
def test_a_folder_that_is_removed_between_two_chunks_is_not_merged(ran, project, folder):
    nodes = movie("1-4", folder)
    removed = '"$(dirname {{ chunk.out }})"' if "chunk" in folder else "{{ out }}"
    removal = f"[ -e once -o $SUBMIT_ITEM != 3 ] || {{ touch once; rm -r {removed}; }}"
    nodes["render"]["command"] = f"{removal}; mkdir -p {folder}; {nodes['render']['command']}"
    assert "movie." not in ran(nodes, "failed", slots=1)
    ran(nodes)
    assert project.lines("seen") == list("1234")


def test_a_chunk_does_not_start_on_its_damaged_partner(ran):
    nodes = {
        "a": {"command": "echo > {{ chunk.out }}/f", "chunks": 2},
        "purge": {"command": "rm {{ nodes.a.out }}/1/f"},
        "b": {"command": TRACE, "needs": "purge", "needs_each": "a"},
    }
    assert ran(nodes, "failed") == ["b.0"]


def test_another_pipelines_file_is_not_reused(project):
    for name in "pq":
        node = {"command": f"[ -e model.txt ] || echo {name} > model.txt", "outputs": "model.txt"}
        project.write(f"{name}.json", {"nodes": {f"train-{name}": node}})
    for name in "pqp":
        project.cli(f"{name}.json")
        assert project.lines("model.txt") == [name]


def test_a_resumed_old_run_does_not_pass_for_the_newer_one(ran, project):
    nodes = {"a": {**MODEL["a"], "command": MODEL["a"]["command"] + "; test -e fixed"}}
    ran(nodes, "failed", X)
    project.write("fixed", "")
    ran(nodes, top=X, params={"x": 2})
    newer = latest(project, "a")[0].resolve()
    assert "`latest` stay" in project.cli("resume", 1).stderr
    assert (project.lines("model.txt"), latest(project, "a")[0].resolve()) == (["1"], newer)
    ran(nodes, top=X, params={"x": 2})
    assert project.lines("model.txt") == ["2"]


def test_a_run_does_not_resume_on_another_runs_output(ran, project):
    for x in (1, 2):
        ran({**MODEL, "b": {"command": "false", "needs": "a"}}, "failed", X, params={"x": x})
    assert "model.txt has changed" in project.cli("resume", 1, code=2).stderr


def test_two_live_runs_do_not_write_one_output(project):
    nodes = {
        "a": {
            "command": f"{after('gate')}; echo > {{{{ params.to }}}}; : {{{{ params.x }}}}",
            "outputs": "{{ params.to }}",
        }
    }
    pipeline = Pipeline.load(project.pipeline(nodes, params={"x": 1, "to": "model.txt"}))
    first = pipeline.submit()
    with pytest.raises(InputError, match=f"run {first.id} is .* has the output model.txt"):
        pipeline.submit(params={"x": 2})
    other = pipeline.submit(params={"x": 2, "to": "other.txt"})
    project.write("gate", "")
    assert [run.wait().state for run in (first, other)] == ["succeeded"] * 2


@pytest.mark.parametrize("output", ["frames/1.exr", "frames/*.exr", "frames"])
@pytest.mark.parametrize("was_the_users", [False, True])
def test_an_earlier_versions_file_is_not_this_ones_output(ran, project, output, was_the_users):
    def version(command, **keys):
        return {"a": {"command": command, "outputs": output, **keys}}

    if was_the_users:
        project.write("frames/1.exr", "by hand")
    ran(first := version(f"{TRACE}; mkdir -p frames; echo 1 > frames/1.exr"))
    ran(version("true"), "failed")
    assert (ran.status.failures()[0].reason, project.lines("frames/1.exr")) == ("missing_output", ["1"])
    assert ran(first) == []
    ran(version("true", keep_outputs=True))


def test_the_earlier_file_is_put_back_after_a_failure(ran, project):
    ran(MODEL, top=X)
    ran({"a": {"command": "echo half > model.txt; false", "outputs": "model.txt"}}, "failed")
    assert (project.lines("model.txt"), ran(MODEL, top=X)) == (["1"], [])


@pytest.mark.parametrize(
    "command",
    ["make -s made/f", "mkdir -p made; cp -u source made/f", "[ -d made ] || { mkdir made; cp source made/f; }"],
)
@pytest.mark.parametrize("output", ["made", "made/f"])
def test_commands_that_skip_what_is_there_still_work(ran, project, command, output):
    if "[ -d" in command and output == "made/f":
        command = "[ -e made/f ] || { mkdir -p made; cp source made/f; }"
    project.write("Makefile", "made/f: source\n\tmkdir -p made; cp source made/f\n")
    project.write("source", "text")
    for version in range(3):
        ran({"a": {"command": f"{command} # {version}", "outputs": output}})
        assert project.lines("made/f") == ["text"]


def test_a_users_own_file_is_never_set_aside(ran, project):
    project.write("given", "mine\n")
    project.write("log", "mine\n")
    for version in range(2):
        ran({"a": {"command": f"test -e given; echo {version} >> log", "outputs": ["given", "log"]}})
    assert (project.lines("given"), project.lines("log")) == (["mine"], ["mine", "0", "1"])


def test_a_file_that_a_new_version_does_not_write_is_kept_until_clean(ran, project):
    for names in ("1 2", "1"):
        ran({"a": {"command": f"mkdir -p parts; cd parts; touch {names}", "outputs": "parts"}})
    assert os.listdir(project.folder / "parts") == ["1"]
    assert len(list(project.folder.glob(".submit/runs/2/replaced/**/parts/2"))) == 1
    project.cli("clean", "--yes")
    assert not (project.folder / ".submit/runs/2/replaced").exists()


@pytest.mark.parametrize("ending", ["exit 1", "kill -9 $PPID"])
def test_a_retry_does_not_take_a_half_written_output(ran, project, ending):
    fetch = f"echo half > f; [ {{{{ attempt }}}} = 2 ] || {{ {ending}; exit; }}; echo whole > f"
    ran({"a": {"command": f"[ -e f ] || {{ {fetch}; }}", "outputs": "f", "retries": 1}})
    assert project.lines("f") == ["whole"]


def test_a_file_that_two_nodes_write_in_turn(ran, project):
    def nodes(word):
        return {
            "a": {"command": f"{TRACE}; echo a > f", "outputs": "f"},
            "b": {"command": f"{TRACE}; echo {word} >> f", "outputs": "f", "needs": "a"},
            "c": {"command": TRACE, "needs": ["a", "b"]},
        }

    assert [ran(nodes(word)) for word in "xxy"] == [["a.0", "b.0", "c.0"], [], ["a.0", "b.0", "c.0"]]
    assert project.lines("f") == ["a", "y"]


def test_outputs_that_are_declared_later_are_recorded_without_a_rerun(ran, project):
    ran({"a": {"command": MODEL["a"]["command"]}}, top=X)
    assert ran(MODEL, top=X) == []
    project.write("model.txt", "2\n")
    assert ran(MODEL, top=X) == ["a.0"]


def test_files_of_chunks_that_are_gone_do_not_reach_a_dependent(ran, project):
    ran(movie("1-3", "{{ out }}"))
    with pytest.warns(UserWarning, match="render starts in an empty folder"):
        assert (ran(movie("1-2", "{{ out }}")), project.lines("seen")) == (
            ["movie.", "render.1", "render.2"],
            list("12"),
        )
    assert (ran(movie("1-3", "{{ out }}")), project.lines("seen")) == (["movie."], list("123"))


def test_declared_files_in_a_shared_folder_go_and_return_with_their_chunks(ran, project):
    for frames, seen, expected in (("1-3", "123", 4), ("2", "2", 1), ("1-3", "123", 1)):
        trace = ran(movie(frames, "{{ out }}", outputs="{{ out }}/{{ chunk.item }}.txt"))
        assert (len(trace), project.lines("seen")) == (expected, list(seen))


def test_a_damaged_run_that_is_moved_away_leaves_no_half_written_result(ran, project):
    nodes = {"a": {"command": f"{TRACE}; echo half > {{{{ out }}}}/f; [ ! -e broken ]; echo full > {{{{ out }}}}/f"}}
    ran(nodes)
    project.write("broken", "")
    ran(nodes, "failed", force=True)
    (project.folder / "broken").unlink()
    (project.folder / ".submit/runs/2").rename(project.folder / "moved")
    assert (ran(nodes), latest(project, "a/f")[0].read_text()) == (["a.0"], "full\n")


def test_other_variables_are_named_and_no_value_is_stored(project):
    project.pipeline({"a": {"command": "echo $SHOW > /dev/null", "chunks": 2}})
    project.cli("pipeline.json", env={**os.environ, "SHOW": "dune-part-three", "TERM": "one", "MY_TOKEN": "secret"})
    assert "warning" not in project.cli("pipeline.json").stderr
    assert "changed since: SHOW." in project.cli("pipeline.json", "--redo", "a:1").stderr
    stored = b"".join(path.read_bytes() for path in (project.folder / ".submit").rglob("*") if path.is_file())
    assert (b"SHOW" in stored, b"dune" in stored, b"MY_TOKEN" in stored) == (True, False, False)


class TestInputs:
    @staticmethod
    def nodes(**keys):
        return {"a": {"command": f"{TRACE}; cat data/x > {{{{ chunk.out }}}}/f", "inputs": "data", "chunks": 2, **keys}}

    @pytest.fixture(autouse=True)
    def _data(self, project):
        for name, text in (("x", "1"), ("y", "1"), ("empty", "")):
            project.write(f"data/{name}", text)

    def test_a_touch_reruns_nothing_and_an_earlier_content_finds_its_results(self, ran, project):
        ran(self.nodes())
        touch(project.folder / "data/x")
        assert ran(self.nodes()) == []
        for text, expected in (("2", ["a.0", "a.1"]), ("1", [])):
            touch(project.write("data/x", text))
            assert (ran(self.nodes()), latest(project, "a/0/f")[0].read_text()) == (expected, text)

    @pytest.mark.parametrize("entry", ["data/empty", "data"])
    def test_touching_an_empty_file_reruns(self, ran, project, entry):
        ran(self.nodes(inputs=entry))
        touch(project.folder / "data/empty")
        assert ran(self.nodes(inputs=entry)) == ["a.0", "a.1"]

    @pytest.mark.parametrize("copy", ["cp -a", "cp -r", "cp -rL", "mv", "tar"])
    def test_a_copy_is_reused_and_hashed_only_once(self, ran, project, copy, monkeypatch):
        nodes = {**self.nodes(), **movie(folder="{{ out }}"), "m": MODEL["a"]}
        ran(nodes, top=X)
        target = project.folder.with_name("copy")
        command = 'mkdir "$2"; tar -C "$1" --format=gnu -c . | tar -C "$2" -x' if copy == "tar" else f'{copy} "$@"'
        subprocess.run(["sh", "-c", command, "sh", project.folder, target], check=True)
        project.folder = target
        assert ran(nodes, top=X) == []
        monkeypatch.setattr(records.Hasher, "digest", None)
        assert ran(nodes, top=X) == []
        assert all(link.is_symlink() for link in latest(project, "*"))

    def test_past_the_hashing_limit_a_new_time_counts_as_a_change(self, ran, project):
        with project.write("data/large", "").open("w") as file:
            file.truncate(records.MAX_HASHED_BYTES + 1)
        assert [ran(self.nodes()), ran(self.nodes())] == [["a.0", "a.1"], []]
        touch(project.folder / "data/large")
        assert ran(self.nodes()) == ["a.0", "a.1"]

    def test_a_submission_reads_no_input_folder_that_a_task_will(self, project, monkeypatch):
        monkeypatch.setattr(records.Hasher, "digest", None)
        assert Pipeline.load(project.pipeline(self.nodes())).run().state == "succeeded"

    @pytest.mark.parametrize(
        ("edit", "state"), [("echo 2 > data/x", "failed"), ("touch -d tomorrow data/x", "succeeded")]
    )
    def test_no_task_runs_on_an_input_that_was_edited_while_it_was_queued(self, project, edit, state):
        nodes = self.nodes(needs_each="gate", retries=2)
        nodes["gate"] = {"command": f"[ $SUBMIT_CHUNK = 0 ] || {after('open')}", "chunks": 2}
        run = Pipeline.load(project.pipeline(nodes)).submit(slots=2)
        eventually(lambda: run.status().nodes["a"].counts["succeeded"])
        subprocess.run(f"{edit}; touch open", shell=True, cwd=project.folder, check=True)
        assert run.wait().state == state
        if state == "failed":
            assert (project.lines(), run.status().nodes["a"].task(1).attempts) == (["a.0"], 1)
            assert "data/x has changed since the run was submitted. Submit the pipeline again" in run.explain("a")

    @pytest.mark.parametrize("name", ["data/x", "data/new"])
    @pytest.mark.parametrize("paused", [False, True])
    def test_a_run_does_not_resume_after_an_edit(self, project, name, paused):
        project.pipeline(self.nodes(setup="test -e fixed"))
        project.run(*["--paused"] * paused, code=int(not paused))
        project.write(name, "edited")
        assert name in (message := project.cli("resume", code=2).stderr) and "Submit the pipeline again" in message

    def test_a_result_whose_input_changed_while_it_ran_is_not_reused(self, ran, project):
        nodes = self.nodes(chunks=1, setup="[ -e kept ] || { cp -p data/x kept; echo 2 > data/x; }")
        ran(nodes)
        shutil.copy2(project.folder / "kept", project.folder / "data/x")
        assert (ran(nodes), latest(project, "a/0/f")[0].read_text()) == (["a.0"], "1")

    @pytest.mark.parametrize("declared", [False, True])
    def test_what_the_run_adds_to_an_input_folder_is_no_edit(self, ran, declared):
        fetch = {"command": "date +%N > data/fetched", "outputs": ["data/fetched"] * declared}
        nodes = {"fetch": fetch, **self.nodes(needs="fetch")}
        assert [ran(nodes), ran(nodes), ran(nodes, force=True)] == [
            ["a.0", "a.1"],
            ["a.0", "a.1"] * (not declared),
            ["a.0", "a.1"],
        ]


class TestCopies:
    def test_latest_is_current_after_a_copy_that_followed_its_links(self, ran, project):
        nodes = {"a": {"command": "echo {{ params.x }} > {{ out }}/f"}}
        ran(nodes, top=X)
        project.folder = Path(shutil.copytree(project.folder, project.folder.with_name("copy")))
        ran(nodes, top=X, params={"x": 2})
        assert latest(project, "a/f")[0].read_text() == "2\n"

    def test_the_copy_of_a_live_run_leaves_the_original_alone(self, project):
        project.pipeline({"a": {"command": f"{TRACE}; {after('gate')}"}})
        run, original = Pipeline.load(project.folder / "pipeline.json").submit(), project.folder
        eventually(project.lines)
        project.folder = Path(shutil.copytree(original, original.with_name("copy"), symlinks=True))
        for command in ("wait", "cancel", "pause", "resume"):
            assert "moved or copied" in project.cli(command, code=2).stderr
        assert "This is a copy" in project.cli("status").stdout
        project.write("gate", "")
        assert project.run()["state"] == "succeeded"
        project.cli("clean", "--yes")
        assert run.status().state == "running"
        (original / "gate").touch()
        assert (run.wait().state, (original / "trace").read_text()) == ("succeeded", "a.0\n")

    def test_whatever_holds_the_old_path_is_made_again_or_named(self, ran, project):
        project.write("in/one", "1")
        nodes = {
            "list": {"command": f'{TRACE}; ls "$PWD"/in/* > {{{{ out }}}}/list'},
            "each": {"command": f"{TRACE}; cat {{{{ chunk.item }}}}", "chunks": {"from": "{{ nodes.list.out }}/list"}},
            "link": {"command": f'{TRACE}; ln -s "$PWD/in/one" {{{{ out }}}}/link'},
            "note": {"command": f"{TRACE}; pwd > {{{{ out }}}}/note"},
        }
        ran(nodes)
        project.folder = project.folder.rename(project.folder.with_name("moved"))
        with pytest.warns(UserWarning, match="/note has the project's former path.*--redo note"):
            assert ran(nodes) == ["each.0", "link.0", "list.0"]
        assert Run.open(project.folder).status().nodes["each"].task(0).item == str(project.folder / "in/one")


class TestWhoseFileItIs:
    def test_a_folder_or_glob_leaves_other_tasks_files_alone(self, ran, project):
        def nodes(version):
            frames = {"command": "touch o/{{ chunk.item }}.exr", "outputs": "o/{{ chunk.item }}*.exr"}
            return {
                "a": {**frames, "chunks": ["s1", "s10"]},
                "b": {"command": f"touch o/b.exr # {version}", "outputs": "o/*.exr", "needs": "a"},
            }

        project.write("o/mine.exr", "")
        project.cli(project.write("q.json", {"nodes": {"q": {"command": "touch o/q.exr", "outputs": "o"}}}))
        for version, redo in ((1, []), (2, []), (2, ["a:0"])):
            ran(nodes(version), redo=redo)
            assert sorted(path.stem for path in project.folder.glob("o/*")) == ["b", "mine", "q", "s1", "s10"]

    def test_an_output_that_is_also_an_input_stays(self, ran, project):
        for word, keys in (("a", {}), ("b", {"inputs": "f"})):
            ran({word: {"command": f"echo {word} >> f", "outputs": "f", **keys}})
        assert project.lines("f") == ["a", "b"]

    @pytest.mark.parametrize("chunks", [1, 2])
    def test_an_output_folder_can_be_the_users_link(self, ran, project, chunks):
        project.write("scratch/mine", "")
        (project.folder / "renders").symlink_to("scratch")
        for x in "121":
            ran({"a": {"command": f"echo {x} > renders/f$SUBMIT_CHUNK", "outputs": "renders", "chunks": chunks}})
            assert (project.lines("scratch/f0"), (project.folder / "scratch/mine").exists()) == ([x], True)

    @pytest.mark.parametrize("chunks", [1, 2])
    @pytest.mark.parametrize("output", ["ref", "ref/genome", "ref/*"])
    def test_what_a_tasks_link_leads_to_is_not_its_work(self, ran, project, output, chunks):
        genome = project.write("data/genome", "acgt")
        before = genome.stat().st_mtime_ns
        for version in range(3):
            ran({"a": {"command": f"ln -sfn data ref # {version}", "outputs": output, "chunks": chunks}}, slots=1)
            assert genome.stat().st_mtime_ns == before

    def test_a_folder_that_holds_another_nodes_output_is_still_checked(self, ran, project):
        for x in "1211":
            a = {"command": f"{TRACE}; mkdir -p res; echo {x} > res/model", "outputs": "res"}
            trace = ran({"a": a, "b": {"command": "cp res/model res/report", "outputs": "res/report", "needs": "a"}})
            assert project.lines("res/report") == [x]
        assert trace == []

    @pytest.mark.parametrize("output", ["frames", "frames/*.exr"])
    def test_an_output_that_all_chunks_share_is_set_aside_for_a_new_version(self, ran, project, output):
        def version(command):
            return {"a": {"command": command, "outputs": output, "chunks": 2}}

        for x in "12":
            frame = "frames/$SUBMIT_CHUNK.exr"
            ran(last := version(f"{TRACE}; mkdir -p frames; [ -e {frame} ] || echo {x} > {frame}"))
            assert project.lines("frames/1.exr") == [x]
        ran(version("true"), "failed")
        assert (ran.status.failures()[0].reason, ran(last)) == ("missing_output", [])

    def test_what_a_killed_task_set_aside_is_put_back(self, ran, project):
        ran(MODEL, top=X)
        ran({"a": {"command": "echo half > model.txt; kill -9 $PPID", "outputs": "model.txt"}}, "failed")
        project.cli("clean", "--yes")
        assert (project.lines("model.txt"), ran(MODEL, top=X)) == (["1"], [])

    def test_an_edited_output_is_made_again_and_the_edit_is_kept(self, ran, project):
        ran(MODEL, top=X)
        project.write("model.txt", "edited")
        assert (ran(MODEL, top=X), ".submit/edited/2-" in ran.status.notes[0]) == (["a.0"], True)
        ran(MODEL, top=X, params={"x": 2})
        project.cli("clean", "--yes")
        assert [path.read_text() for path in project.folder.glob(".submit/edited/**/model.txt")] == ["edited"]

    def test_a_dependents_chunks_may_use_their_prerequisites_files_up(self, ran):
        nodes = movie(folder="{{ out }}")
        nodes["movie"] = {"command": "gzip {{ nodes.render.out }}/{{ chunk.item }}.txt", "chunks": {"frames": "1-3"}}
        assert len(ran(nodes, slots=1)) == 3

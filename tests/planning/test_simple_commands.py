import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import Pipeline
from submitter.planning.node_compiler import NodeCompiler
from submitter.planning.program import command_line, render
from submitter.planning.shell import BUILTINS_AND_KEYWORDS
from submitter.spec.documents import Document
from submitter.spec.reader import read_pipeline
from submitter.testing import AWKWARD
from tests.seeded import seeded


def compiled(line, value="", **keys):
    document = Document({"params": {"v": value}, "nodes": {"a": {"command": line, **keys}}}, "p")
    pipeline = read_pipeline(document, {})
    return NodeCompiler(pipeline, []).program(pipeline.nodes["a"])


def test_the_list_of_builtins_and_keywords_matches_bash():
    words = subprocess.check_output(["bash", "-c", "compgen -b -k"], text=True).split()
    assert {word for word in words if word.isalpha() or word == "."} == BUILTINS_AND_KEYWORDS


@pytest.mark.parametrize(
    "line", ["a $B", 'a "$B"', "a *", "a ~", "A=1 a", "a > b", "a | b", "a\nb", "a \\b", "a #b", "a {b,c}", "time a"]
)
def test_a_line_with_shell_syntax_gets_a_shell(line):
    assert not compiled(line).shortcut


def test_setup_lines_and_wrappers_get_a_shell():
    assert [bool(compiled("a b", **keys).shortcut) for keys in ({}, {"setup": "c"}, {"wrapper": "c"})] == [1, 0, 0]


PIECES = [*"aé-=%,:\t  ", "''", "'$b \"*'", '"it\'s"', '"{{ params.v }}"', "{{ params.v }}"]


@seeded(150)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from(["", "a b", AWKWARD]))
def test_a_program_gets_the_same_words_without_the_shell(pieces, value):
    program = compiled(f"/usr/bin/printf '<%s>' {''.join(pieces)}", value)
    directly = subprocess.check_output([render(word, {}) for word in program.shortcut])
    assert directly == subprocess.check_output(command_line(program, {}))


def outcome(project, line):
    run = Pipeline.from_dict({"nodes": {"a": {"command": line}}}, folder=project.folder).submit()
    return run.wait().nodes["a"].task(0).exit_code, run.log("a")


def test_the_shell_is_used_if_the_program_cannot_be_started_directly(project):
    project.write("old.sh", "echo no first line\n").chmod(0o755)
    assert outcome(project, "./old.sh") == (0, "no first line\n")
    code, log = outcome(project, "no-such-program x")
    assert (code, log.startswith("bash: "), "no-such-program" in log) == (127, True, True)


def test_a_tilde_on_the_path_is_expanded(project, monkeypatch):
    project.write("bin/uname", "#!/bin/sh\necho mine").chmod(0o755)
    monkeypatch.setenv("HOME", str(project.folder))
    monkeypatch.setenv("PATH", f"~/bin:{os.environ['PATH']}")
    assert outcome(project, "uname") == (0, "mine\n")


def test_inherited_shell_functions_win_over_programs(project, monkeypatch):
    monkeypatch.setitem(os.environ, "BASH_FUNC_uname%%", "() { echo exported; }")
    assert outcome(project, "uname") == (0, "exported\n")
    monkeypatch.setenv("BASH_ENV", str(project.write("functions", "id() { echo sourced; }")))
    assert outcome(project, "id") == (0, "sourced\n")

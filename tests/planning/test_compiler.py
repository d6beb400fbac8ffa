import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from submitter import Pipeline
from submitter.planning.node_compiler import NodeCompiler
from submitter.planning.program import command_line
from submitter.spec.documents import Document
from submitter.spec.reader import read_pipeline
from submitter.testing import AWKWARD
from tests.seeded import seeded

SCRIPTS = {
    "printf %s {{ params.v }}": "V",
    "printf %s '<{{ params.v }}>'": "<V>",
    'printf %s "<{{params.v}}>"': "<V>",
    "printf %s $'\\t{{ params.v }}\\''": "\tV'",
    'printf %s "it\'s {{ params.v }}"': "it's V",
    "printf %s \"$(printf %s '{{ params.v }}' {{ params.v }}.)\"": "VV.",
    'printf %s "`printf %s {{ params.v }}.`"': "V.",
    "# it's a comment {{ params.v }}\nprintf %s {{ params.v }}": "V",
    'printf %s "${{ params.v }}" "a\\{{ params.v }}"': "$Va\\V",
    "cat <<END\nit's {{ params.v }}\nEND\nprintf %s '{{ params.v }}'": "it's V\nV",
    "cat <<-'END'\n\t$HOME `x` \\ {{ params.v }}\n\tEND\nprintf %s {{ params.v }}": "$HOME `x` \\ V\nV",
    "cat <<< {{ params.v }}": "V\n",
    'printf %s "$(case a in a) printf %s {{ params.v }}.;; esac)"': "V.",
    "f() { printf %s {{ params.v }} $#; }; f 1 2; printf %s $#": "V20",
    "x=abc; printf %s ${#x} {a,b} $((1 << 2)) {{ params.v }}; echo 1 | awk '{if (1) {print $1}}'": "3ab4V1\n",
    "printf %s \"${unset:-{{ params.v }}}\" {{ '{{' }}.ID}}": "V{{.ID}}",
    "((printf %s {{ params.v }}) | cat)": "V",
}


def run_script(script, value):
    pipeline = read_pipeline(Document({"params": {"v": value}, "nodes": {"a": {"command": script}}}, "p"), {})
    program = NodeCompiler(pipeline, []).program(pipeline.nodes["a"])
    return subprocess.run(command_line(program, {}), capture_output=True)


@pytest.mark.parametrize("script", SCRIPTS)
@seeded(15)
@given(value=st.text(st.sampled_from(list("'\"\\$`(){}[]*?!#~;&|<> \t\né-a%"))))
@example(value=AWKWARD)
@example(value="\nEND\n{{ out }}")
def test_a_value_reaches_the_command_byte_for_byte(script, value):
    assert run_script(script, value).stdout.decode() == SCRIPTS[script].replace("V", value)


def test_arithmetic_takes_numbers_and_runs_nothing_else(tmp_path):
    assert run_script("echo $(( {{ params.v }} + 1 ))", -5).stdout == b"-4\n"
    assert run_script("echo $(( {{ params.v }} ))", f"a[$(touch {tmp_path}/ran)]").returncode == 1
    assert not (tmp_path / "ran").exists()


def log_of(project, params=None, **node):
    run = Pipeline.from_dict({"params": params, "nodes": {"a": node}}, folder=project.folder).submit()
    status = run.wait()
    return status.state, "".join(run.log("a", task.chunk) for task in status.nodes["a"].tasks)


def test_a_string_runs_with_errexit_and_pipefail(project):
    assert log_of(project, command="false | cat; echo reached") == ("failed", "")


def test_a_list_parameter_becomes_words(project):
    assert log_of(project, {"w": ["a b", 1]}, command=["printf", "<%s>", "{{ params.w }}"])[1] == "<a b><1>"


def test_ranges_of_size_and_block(project):
    command = "echo {{ chunk.index }}/{{ chunk.count }} {{ chunk.start }} $SUBMIT_STOP"
    chunks = {"size": "{{ params.n }}", "block": 40}
    assert log_of(project, {"n": 100}, command=command, chunks=chunks)[1] == "0/3 0 40\n1/3 40 80\n2/3 80 100\n"


def test_setup_shares_the_commands_shell(project):
    assert log_of(project, setup=["greet() { echo hi; }"], command="greet")[1] == "hi\n"


@pytest.mark.parametrize("wrapper", [["env", "-i", "W=a b"], "env -i 'W=a b'"])
def test_values_pass_through_a_wrapper_that_clears_the_environment(project, wrapper):
    node = {"setup": "echo first", "wrapper": wrapper, "command": "echo $W {{ params.v }}"}
    assert log_of(project, {"v": AWKWARD}, **node)[1] == f"first\na b {AWKWARD}\n"


def test_a_nodes_env_overrides_the_thread_count_and_chooses_the_path(project):
    project.write("bin/mine", "#!/bin/sh\necho $OMP_NUM_THREADS $MKL_NUM_THREADS").chmod(0o755)
    env = {"OMP_NUM_THREADS": 7, "PATH": str(project.folder / "bin")}
    assert log_of(project, command=["mine"], env=env, cpu="none", ram="none")[1] == "7 1\n"

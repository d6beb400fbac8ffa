import os
import pty
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers import SUBMIT

SET_UP = {
    "bash": (["--norc", "-i"], 'eval "$(submit completion bash)"'),
    "zsh": (["-f", "-i"], 'bindkey -e; autoload -U compinit; compinit -u -D; eval "$(submit completion zsh)"'),
}
COMPLETED = {
    "submit expl": "submit explain",
    "submit pip": "submit pipeline.json",
    "submit shots/m": "submit shots/my shot.yaml",
    "submit pipeline.json --dry": "submit pipeline.json --dry-run",
    "submit pipeline.json --engine ht": "submit pipeline.json --engine htcondor",
    "submit pipeline.json --redo re": "submit pipeline.json --redo render",
}


@pytest.fixture
def env(project):
    project.pipeline({"render": {"command": "true"}, "two words": {"command": "true"}})
    project.write("shots/my shot.yaml", "nodes: [{name: listed, command: 'true'}]")
    home = os.environ["XDG_STATE_HOME"]
    return {**os.environ, "PATH": f"{Path(SUBMIT).parent}:{os.environ['PATH']}", "HOME": home, "TERM": "vt100"}


def shell(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("name", SET_UP)
def test_pressing_tab(project, env, name):
    """After each tab, Ctrl-A and a prefix turn the line into an echo of itself."""
    flags, set_up = SET_UP[name]
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(["setsid", "--ctty", shell(name), *flags], cwd=project.folder, env=env, **terminal)
    project.started.append(process)
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as screen:
        keys = [set_up, *(f"{typed}\t\x01echo >>lines " for typed in COMPLETED), "exit\n"]
        screen.write("\n".join(keys).encode())
        with suppress(OSError):
            screen.readall()
    assert project.lines("lines") == list(COMPLETED.values())


def test_fish(project, env):
    script = 'submit completion fish | source; for typed in $argv; complete --do-complete "$typed"; end'
    shown = subprocess.check_output([shell("fish"), "-N", "-c", script, *COMPLETED], cwd=project.folder, env=env)
    offered = [line.partition("\t")[0] for line in shown.decode().splitlines()]
    assert offered == [line[typed.rindex(" ") + 1 :] for typed, line in COMPLETED.items()]


def test_what_is_offered(project, env):
    def offered(*words):
        line = {"COMP_WORDS": "\n".join(["submit", *words]), "COMP_CWORD": str(len(words))}
        done = project.cli(env={**env, **line, "_SUBMIT_COMPLETE": "bash_complete"})
        assert done.stderr == ""
        return [entry.removeprefix("plain,") for entry in done.stdout.split()]

    assert offered("logs", "") == ["file,"]
    run = project.run()["run"]
    assert offered("p") == ["plan", "pause", "predict", "probe", "pipeline.json"]
    assert offered("logs", "") == [run, "render", "pipeline.json", "shots/"]
    assert offered("logs", run, "") == ["render"]
    assert offered("logs", "render", "") == []
    assert offered("plan", "'shots/my shot.yaml'", "--to", "") == ["listed"]
    assert offered("status", "--work", "") == ["dir,"]
    assert offered("pipeline.json", "--engine", "=", "sg") == ["sge"]
    assert offered("--v") == ["--version", "--verbose"]
    assert offered("-v", "logs", run, "") == ["render"]
    assert offered("-v", "pipeline.json", "--to", "") == ["render"]
    assert offered("stauts", "--to", "") == []

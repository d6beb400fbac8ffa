import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from submitter.testing import after
from tests.helpers import SUBMIT

PLUGIN = """
import logging

import click

from submitter import Run

read_status = Run.status


def log_and_read_status(run, **flags):
    logging.getLogger("submitter.test").debug("core [bold]record")
    return read_status(run, **flags)


Run.status = log_and_read_status


@click.group()
def noisy():
    pass


@noisy.command()
def inner():
    logging.getLogger("submitter_plugins.test").debug("plugin record \\x1b]0;title")
    logging.getLogger("urllib3").info("library record")


@click.command()
@click.option("-v", "--volume")
def own(volume):
    click.echo(volume)
"""


@pytest.fixture
def env(project):
    """Installs a plugin with commands, and makes each reading of a status log a record."""
    project.write("site/sitecustomize.py", PLUGIN)
    project.write("site/noisy-1.dist-info/METADATA", "Name: noisy\nVersion: 1\n")
    entry_points = "[dag_submitter.commands]\nnoisy = sitecustomize:noisy\nown = sitecustomize:own\n"
    project.write("site/noisy-1.dist-info/entry_points.txt", entry_points)
    return {**os.environ, "PYTHONPATH": str(project.folder / "site"), "TERM": "xterm"}


def test_the_flag_works_before_and_after_a_pipeline_or_a_command_and_spares_json(project, env):
    project.pipeline({"a": {"command": "true"}})
    for line in ("-v pipeline.json", "pipeline.json -v", "--verbose status", "status --verbose"):
        done = project.cli(*line.split(), "--json", env=env)
        assert json.loads(done.stdout)["state"] == "succeeded"
        assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ submitter.test: core", done.stderr, re.MULTILINE), line
    assert project.cli("status", env=env).stderr == ""
    assert "Did you mean 'status'?" in project.cli("-v", "statsu", code=2).stderr


@pytest.mark.parametrize("line", ["-v noisy inner", "noisy -v inner", "noisy inner -v", "-v noisy -v inner -v"])
def test_a_plugins_command_logs_each_record_once_and_libraries_stay_quiet(project, env, line):
    (record,) = project.cli(*line.split(), env=env).stderr.splitlines()
    assert record.endswith("submitter_plugins.test: plugin record ?]0;title")


def test_a_plugins_own_flag_keeps_its_meaning(project, env):
    assert project.cli("-v", "own", "-v", "11", env=env).stdout == "11\n"


def test_records_are_printed_above_the_live_table(project, env):
    project.pipeline({"a": {"command": after("gate")}})
    ours, theirs = pty.openpty()
    argv = [SUBMIT, "-v", "pipeline.json"]
    project.started.append(subprocess.Popen(argv, cwd=project.folder, stdout=theirs, stderr=theirs, env=env))
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while True:
            screen += terminal.read(4096)
            if b"1 running" in screen:
                project.write("gate", "")
    # The next record starts on a line from which the table has been erased.
    before_record = screen.partition(b"1 running")[2].partition(b"submitter.test: core [bold]record")[0]
    assert re.search(rb"\x1b\[2K[\d :,-]+$", before_record), screen

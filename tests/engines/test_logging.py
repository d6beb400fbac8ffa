"""Scheduler commands and slurmrestd requests are logged, and no credential or environment value is."""

import json
import logging
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from submitter.engine import RunFolder, SchedulerError, SchedulerUnreachable, run_command
from submitter_plugins.engines.sge import GridEngine
from submitter_plugins.engines.slurm.rest_client import Client
from submitter_plugins.engines.slurm.rest_options import RestOptions
from submitter_plugins.engines.slurm.rest_versions import Api

TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJzdW4iOiJhZGEifQ.hunter2"
API = Api.assumed(42)


@pytest.fixture(autouse=True)
def _debug_log(caplog):
    for name in ("submitter", "submitter_plugins"):
        caplog.set_level(logging.DEBUG, name)


@pytest.fixture
def program(tmp_path):
    """Writes a stand-in for a scheduler's command, so that what it prints is not on its command line."""

    def write(script, name="program"):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    return write


def run(*argv, env=None, timeout_s=60, **options):
    return run_command(argv, env={"PATH": os.defpath, **(env or {})}, timeout_s=timeout_s, **options)


def test_a_command_is_logged_with_its_time_exit_code_and_reply(caplog):
    run("sh", "-c", "echo out; echo err >&2; exit 3")
    (record,) = caplog.records
    assert record.levelno == logging.DEBUG
    expected = r"sh -c 'echo out; echo err >&2; exit 3' took \d+\.\d+ s and exited with 3\nerr\s+out"
    assert re.fullmatch(expected, record.getMessage())


def test_a_long_reply_is_cut_in_the_log_only(caplog, program):
    assert len(run(program("printf %05000d 0")).stdout) == 5000
    assert caplog.messages[0].endswith(f"\n{'0' * 2000} [3,000 more characters]")


def test_a_timeout_is_logged_with_the_output_so_far(caplog, program):
    with pytest.raises(SchedulerUnreachable):
        run(program("echo connecting; sleep 600"), timeout_s=2)
    assert re.search(r"failed: .* gave no answer within 2 s\.\nconnecting", caplog.text)


def test_a_command_that_cannot_start_is_logged(caplog):
    with pytest.raises(SchedulerError):
        run("no-such-program", "--all")
    assert re.search("no-such-program --all took .* failed: cannot run no-such-program", caplog.text)


@pytest.mark.parametrize(
    "script",
    [
        f"echo SLURM_JWT={TOKEN}",
        f"echo 'bad token {TOKEN}' >&2",
        "env",
        'echo "cannot parse $key"',
        'printf "%01995d%s" 0 "$key"',
        "echo 'Environment = \"OF_ANOTHER_JOB=a hunter2\"'",
    ],
)
def test_no_secret_in_a_reply_is_logged(caplog, program, script):
    reply = run(program(script), env={"key": "hunter2, 'and'\nhunter3", "pin": "x9z"})
    assert "hunter2" in reply.stdout + reply.stderr
    assert not re.search("hunt|x9z|eyJ[hz]", caplog.text)


@pytest.mark.parametrize(
    "arguments", [["-v", "key=hunter2"], ["--export=ALL,key=hunter2"], ["KEY=hunter2"], [f"--token={TOKEN}"]]
)
def test_no_secret_in_an_argument_is_logged(caplog, arguments):
    run("true", *arguments, "job.sh", env={"KEY": ""})
    assert "job.sh took" in caplog.text
    assert "hunter2" not in caplog.text


def test_grid_engines_job_details_are_not_logged(caplog, program, tmp_path, monkeypatch):
    job = "<JB_job_number>7</JB_job_number><JB_name>x.a.1-abcdef.2</JB_name><state>Eqw</state>"
    details = r"job_number: 7\nenv_list: key=hunter2\nerror reason 1: no such folder\n"
    listing = f"<job_info><job_list>{job}</job_list></job_info>"
    program(f"if [ $1 = -j ]; then printf '{details}'; else echo '{listing}'; fi", "qstat")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    (row,) = GridEngine({}).query("1-abcdef", RunFolder(str(tmp_path)))
    assert row.detail.endswith("no such folder")
    assert "qstat -j 7 took" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.fixture
def client_of(monkeypatch):
    """Returns a client of a loopback server. `respond(headers, body)` gives a status and text, or None to hang up."""
    monkeypatch.setenv("SLURM_JWT", TOKEN)

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            if response := self.server.respond(dict(self.headers), body):
                self.send_response(response[0])
                self.end_headers()
                self.wfile.write(response[1].encode())

        do_GET = do_POST = reply

    with HTTPServer(("127.0.0.1", 0), Handler) as server:

        def client_of(respond):
            server.respond = respond
            return Client(RestOptions(url=f"http://127.0.0.1:{server.server_port}"))

        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield client_of
        server.shutdown()


def test_a_request_is_logged_with_its_time_status_and_reply(caplog, client_of):
    client_of(lambda *_: (200, json.dumps({"jobs": ["x" * 5000]}))).call("GET", API, "jobs/")
    (message,) = caplog.messages
    expected = r'GET /slurm/v0.0.42/jobs/ took \d+\.\d+ s and gave HTTP 200\n{"jobs": \["x+ \[3,014 more characters\]'
    assert re.fullmatch(expected, message)


def test_a_request_with_no_reply_is_logged(caplog, client_of):
    with pytest.raises(SchedulerUnreachable):
        client_of(lambda *_: None).call("GET", API, "ping")
    assert re.search(r"GET /slurm/v0.0.42/ping took .* failed\n.* gave no answer", caplog.text)


@pytest.mark.parametrize("status", [200, 302, 401, 502])
def test_a_token_that_the_server_repeats_is_not_logged(caplog, client_of, status):
    with suppress(SchedulerError):
        client_of(lambda headers, _: (status, f"bad token {headers['X-SLURM-USER-TOKEN']}")).call("GET", API, "ping")
    assert f"gave HTTP {status}\nbad token [token]" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("respond", "logged"),
    [
        (lambda _, body: (200, f'{{"job_id": 17, "request": {body}}}'), '{"job_id": 17}'),
        (lambda _, body: (502, f"<html>{body}</html>"), "characters that are not a reply from Slurm"),
        (lambda *_: (400, json.dumps({"errors": [f"bad value {os.environ['KEY']}"]})), "bad value ${KEY}"),
    ],
    ids=["in JSON", "in an error page", "in an error"],
)
def test_a_body_that_the_server_repeats_is_not_logged(caplog, client_of, monkeypatch, respond, logged):
    monkeypatch.setenv("KEY", 'a "hunter2"')
    body = {"job": {"environment": {"KEY": os.environ["KEY"]}}, "script": "echo hunter3"}
    client_of(respond).call("POST", API, "job/submit", body)
    assert logged in caplog.text
    assert "hunter" not in caplog.text

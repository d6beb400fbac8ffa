"""Against the real slurmrestd, from a machine on which Slurm's commands do not work."""

import json
import os
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from submitter.engine import RunFolder, SchedulerError, SchedulerUnreachable, Target
from submitter.testing import TRACE, Bench, EngineConformance, after, eventually, states
from submitter_plugins.engines.slurm import SlurmEngine
from submitter_plugins.engines.slurm.rest import SlurmRestEngine
from tests.clusters.slurm import Slurm
from tests.engines.cora import accuracy_on_cora
from tests.engines.site_faults import FAILS_ONCE

pytestmark = pytest.mark.cluster

VERSIONS = ("v0.0.36", "v0.0.37", "v0.0.38")
FLAKY = FAILS_ONCE["a"]


def new_token(slurm, lifespan_s=3600):
    return slurm.run("scontrol", "token", f"lifespan={lifespan_s}").strip().removeprefix("SLURM_JWT=")


def site_without_commands(slurm, monkeypatch, folder):
    folder.mkdir()
    for program in SlurmEngine.programs:
        (folder / program).write_text("#!/bin/sh\nexit 127\n")
        (folder / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    monkeypatch.setenv("SLURM_JWT", new_token(slurm))
    return replace(slurm.site(url=slurm.env["SLURMRESTD_URL"]), engine="slurm-rest")


@pytest.fixture
def rest_site(slurm, monkeypatch, tmp_path_factory):
    return site_without_commands(slurm, monkeypatch, tmp_path_factory.mktemp("remote") / "bin")


@pytest.fixture
def on_rest(rest_site, project):
    return Bench(rest_site, project.folder)


@pytest.fixture
def token_file(rest_site, slurm, tmp_path):
    path = tmp_path / "token"
    path.touch(0o600)
    path.write_text(slurm.run("scontrol", "token"))
    return str(path)


def engine_for(site, **options):
    return SlurmRestEngine({**site.options, **options})


@contextmanager
def gateway(upstream, intercept, tls):
    """A proxy on loopback. `intercept(request, forward)` returns (status, headers, body), or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def forward():
                connection = HTTPConnection(upstream.removeprefix("http://"))
                connection.request(self.command, self.path, body or None, dict(self.headers))
                reply = connection.getresponse()
                result = reply.status, {}, reply.read()
                connection.close()
                return result

            if result := intercept(self, forward):
                self.send_response(result[0])
                for header in result[1].items():
                    self.send_header(*header)
                self.end_headers()
                with suppress(OSError):
                    self.wfile.write(result[2])

        do_GET = do_POST = do_DELETE = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def proxy(rest_site):
    with ExitStack() as stack:
        yield lambda intercept, tls=None: stack.enter_context(gateway(rest_site.options["url"], intercept, tls))


class TestSlurmRest(EngineConformance):
    @pytest.fixture
    def site(self, rest_site):
        return rest_site


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_carries_a_run_from_workers_too(on_rest, slurm, token_file, monkeypatch, version):
    monkeypatch.delenv("SLURM_JWT")
    profile = on_rest.profile(api_version=version, token_file=token_file, worker_commands=False)
    resources = {"gpus": 1, "slots": [2, 3], "memory": "300M", "time": "90s", "exclude_hosts": "gpu01"}
    nodes = {
        "a": {"command": f"{TRACE}; [ $SUBMIT_CHUNK = 0 -o $SUBMIT_ATTEMPT = 2 ]", "chunks": 2, "retries": 1},
        "b": {"command": TRACE, "needs_each": "a"},
        "c": {"command": "echo $SLURM_CPUS_ON_NODE {{ slots }}", "needs": "b", "resources": resources},
    }
    run = on_rest.submit(nodes, engine=profile)
    on_rest.finish(run)
    assert sorted(on_rest.lines()) == ["a.0", "a.1", "a.1", "b.0", "b.1"]
    assert run.log("c") == "3 3\n"
    assert "gpu02 300M 2:00" in slurm.history(run, "%N %m %l")


@pytest.mark.parametrize("version", VERSIONS)
def test_elements_are_resized_and_cancelled_separately(rest_site, slurm, tmp_path, version):
    job = slurm.run("sbatch", "--parsable", "--hold", "--array=0-5", "-Jr.1", "-o/dev/null", "--wrap=true").strip()
    # This splits them off the array, which v0.0.36 cannot do itself. A change of priority would lift the hold.
    slurm.run("scontrol", "update", f"job={job}_[0,1,3]", "comment=apart")
    engine = engine_for(rest_site, api_version=version)
    engine.resize(Target(job, [0]), 3)
    engine.cancel([Target(job, [1, 2, 4, 5])])
    # v0.0.36 cannot cancel part of an array, and must not cancel more than was asked.
    left = [(index, 3 if index == 0 else 1) for index in (range(6) if version == "v0.0.36" else (0, 3))]
    assert slurm.queue("%K %C") == [f"{index} {slots}" for index, slots in left]
    seen = [row for row in engine.query("r", RunFolder(str(tmp_path))) if row.id == job and row.phase == "held"]
    assert sorted((index, row.slots) for row in seen for index in row.elements) == left
    for _ in range(2):
        engine.cancel([Target(job), Target(job, [1]), Target("999999")])
    assert slurm.queue() == []


def test_a_list_of_elements_that_the_server_cuts_short_loses_none(rest_site, slurm, tmp_path):
    indices = [index for index in range(200) if index % 3]
    flags = [f"--array={','.join(map(str, indices))}", "--comment=cut.1:elements=200", "-o/dev/null"]
    slurm.run("sbatch", "--hold", *flags, "--wrap=true")
    (row,) = engine_for(rest_site).query("cut", RunFolder(str(tmp_path)))
    assert set(indices) <= set(row.elements) <= set(range(1, 200))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_hosts_are_those_that_sinfo_shows(rest_site, slurm, monkeypatch, version):
    rest = engine_for(rest_site, api_version=version)
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(":")[2])
    slurm.use(monkeypatch)
    eventually(lambda: set(rest.site().hosts) == set(SlurmEngine({}).site().hosts), "both to agree", timeout_s=30)
    assert SlurmEngine({}).site().limits == {"MaxArraySize": "1001", "MaxJobCount": "10000"}


def test_the_newest_version_on_offer_is_used(rest_site, proxy):
    paths = []

    def without_38(request, forward):
        paths.append(request.path)
        return (404, {}, b"") if "v0.0.38" in request.path else forward()

    engine_for(rest_site, url=proxy(without_38)).site()
    assert paths[-1] == "/slurm/v0.0.37/nodes/"
    with pytest.raises(SchedulerError, match=r"does not serve Slurm's API in v0\.0\.44"):
        engine_for(rest_site, api_version="v0.0.44").site()


def test_directives_and_job_fields_reach_slurm(on_rest, slurm):
    options = {"directives": ["-t 1:30:00 --nice=7", "-w rr01"], "job_fields": {"account": "film"}}
    run = on_rest.submit({"a": {"command": "true", "options": options}}, engine=on_rest.profile(worker_commands=False))
    assert run.wait().state == "succeeded"
    assert "1:30:00 7 rr01 film" in slurm.history(run, "%l %y %N %a")


def test_tasks_get_the_environment_and_umask_unchanged(on_rest, monkeypatch):
    values = {"A": "007", "B": "true", "C": "", "D": "1.50", "E": "a=b\nc\\n é", "F": "null", "G": "caf\udce9"}
    for name, value in values.items():
        monkeypatch.setenv(f"ODD_{name}", value)
    umask = os.umask(0o027)
    try:
        run = on_rest.submit({"a": {"command": "umask; env -0 > environment"}})
    finally:
        os.umask(umask)
    on_rest.finish(run)
    environment = os.fsdecode((on_rest.folder / "environment").read_bytes()).split("\0")
    assert sorted(line for line in environment if line.startswith("ODD_")) == [
        f"ODD_{n}={v}" for n, v in values.items()
    ]
    assert run.log("a") == "0027\n"


def test_the_token_reaches_no_file_and_no_job(on_rest, slurm, project, monkeypatch):
    token = os.environ["SLURM_JWT"]
    monkeypatch.setenv("A_COPY", f"Bearer {token}")
    nodes = {"a": {**FLAKY, "command": f"env; {FLAKY['command']}"}, "b": {"command": after("gate"), "needs": "a"}}
    project.pipeline(nodes, **{"finally": "echo report $SLURM_JWT"})
    output = [project.cli("pipeline.json", "--engine", on_rest.profile(), *flags) for flags in (["--dry-run"], [])]
    run = project.latest()
    on_rest.until(run, lambda status: status.nodes["b"].state == "running")
    assert "SLURM_JOB_ID=" in run.log("a")
    # Slurm's own folder holds the environment of every job.
    places = [project.folder, slurm.folder / "state", slurm.folder / "log"]
    stored = []
    # Unlike rglob, os.walk passes over the folder of a job that Slurm purges meanwhile.
    for path in (Path(folder, name) for place in places for folder, _, names in os.walk(place) for name in names):
        with suppress(FileNotFoundError):
            stored.append(path.read_bytes())
    output += [project.cli("status"), project.cli("cancel")]
    on_rest.finish(run, "cancelled")
    stored += [path.read_bytes() for path in project.folder.rglob("*") if path.is_file()]
    assert b"report\n" in stored
    assert not any(token.encode() in content for content in stored)
    assert not any(token in done.stdout + done.stderr for done in output)


def test_a_bad_or_expired_token_is_named(rest_site, slurm, monkeypatch):
    def error_message(token):
        monkeypatch.setenv("SLURM_JWT", token)
        try:
            engine_for(rest_site).site()
        except SchedulerError as error:
            assert token not in str(error)
            return str(error)

    assert "the token in SLURM_JWT is not valid" in error_message(new_token(slurm)[:-8] + "AAAAAAAA")
    short_lived = new_token(slurm, lifespan_s=1)
    assert "The token in SLURM_JWT expired at" in eventually(lambda: error_message(short_lived), "the token to expire")


def test_workers_with_neither_commands_nor_token_leave_it_to_wait(on_rest):
    run = on_rest.submit({"a": FLAKY}, engine=on_rest.profile(worker_commands=False))
    eventually(lambda: on_rest.lines() and "needs `submit wait`" in run.explain(), "the note")
    assert on_rest.lines() == ["a.0"]
    assert run.wait().state == "succeeded"
    on_rest.finish(run)


def test_workers_find_commands_that_are_not_on_the_path(on_rest, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    command = ["/bin/sh", "-c", '[ "$PATH $SUBMIT_ATTEMPT" = "/nowhere 2" ]']
    on_rest.finish(on_rest.submit({"a": {"command": command, "retries": 1}}))


def test_tls_is_verified(rest_site, proxy, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    argv = ["openssl", *options.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(argv, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    requests_seen = []
    url = proxy(lambda request, forward: requests_seen.append(request.path) or forward(), tls)
    with pytest.raises(SchedulerError, match=r"(?s)cannot be verified.*ca_bundle") as refusal:
        engine_for(rest_site, url=url).site()
    assert (refusal.type, requests_seen) == (SchedulerError, [])
    with pytest.raises(SchedulerError, match=r"absent\.pem"):
        engine_for(rest_site, url=url, ca_bundle=str(tmp_path / "absent.pem")).site()
    assert len(engine_for(rest_site, url=url, ca_bundle=str(certificate)).site().hosts) == 5


def test_the_token_follows_no_redirect_and_passes_no_proxy(rest_site, proxy, monkeypatch):
    requests_seen = []
    elsewhere = proxy(lambda request, _: requests_seen.append(request.path))
    monkeypatch.setenv("http_proxy", elsewhere)
    monkeypatch.setenv("no_proxy", "")
    url = proxy(lambda request, _: (307, {"Location": elsewhere + request.path}, b""))
    with pytest.raises(SchedulerError, match="redirects to"):
        engine_for(rest_site, url=url).site()
    assert requests_seen == []


def test_an_error_page_that_repeats_the_token_is_redacted(rest_site, proxy):
    url = proxy(lambda request, _: (400, {}, request.headers["X-SLURM-USER-TOKEN"].encode()))
    with pytest.raises(SchedulerError, match=r"HTTP 400:\s+\[token\]$"):
        engine_for(rest_site, url=url).site()


def test_a_silent_server_times_out(rest_site, proxy):
    over = threading.Event()
    url = proxy(lambda *_: over.wait() and None)
    try:
        with pytest.raises(SchedulerUnreachable, match="no answer within 1 s"):
            engine_for(rest_site, url=url, timeout_s=1).site()
    finally:
        over.set()


@pytest.mark.parametrize(
    ("is_delivered", "reply"),
    [(True, None), (True, (504, {}, b"<h1>Gateway</h1>")), (True, (200, {}, b'{"job_i')), (False, None)],
    ids=["hung up", "gateway time-out", "cut short", "never arrived"],
)
def test_a_submission_with_a_lost_reply_runs_once(on_rest, slurm, proxy, is_delivered, reply):
    submissions = []

    def lose_the_second(request, forward):
        if request.path.endswith("/submit"):
            # The first is the guard.
            submissions.append(request.path)
            if len(submissions) == 2:
                return (is_delivered and forward(), reply)[1]
        return forward()

    nodes = {"a": {"command": TRACE}, "b": {"command": TRACE, "needs": "a"}}
    run = on_rest.submit(nodes, engine=on_rest.profile(url=proxy(lose_the_second)))
    on_rest.finish(run)
    assert on_rest.lines() == ["a.0", "b.0"]
    assert sum(".a." in name for name in slurm.history(run)) == 1


def test_a_failed_query_is_not_an_empty_queue(rest_site, proxy, tmp_path):
    for reply in ((500, {}, json.dumps({"errors": [], "jobs": []}).encode()), (200, {}, b'{"errors": []}')):
        url = proxy(lambda request, forward, reply=reply: reply if "/jobs" in request.path else forward())
        with pytest.raises(SchedulerUnreachable):
            engine_for(rest_site, url=url).query("run", RunFolder(str(tmp_path)))


def test_a_refusal_is_given_in_slurms_words(on_rest, slurm):
    with pytest.raises(SchedulerError, match=r"(?s)refused the node 'a'.*Invalid feature"):
        on_rest.submit({"a": {"command": "true", "options": {"directives": ["-C absent"]}}})
    slurm.wait_until_empty()


def test_an_array_over_the_sites_limit_says_what_to_set(on_rest):
    with pytest.raises(SchedulerError, match="Set `max_array`"):
        on_rest.submit({"a": {"command": "true", "chunks": 1002, "pack": 1}}, engine=on_rest.profile(max_array=2000))


def test_a_full_queue_is_served_in_waves(project, monkeypatch, tmp_path):
    with Slurm(EXTRA_CONF="MaxJobCount=12", MIN_JOB_AGE=2) as slurm, monkeypatch.context() as patch:
        bench = Bench(site_without_commands(slurm, patch, tmp_path / "bin"), project.folder)
        run = bench.submit({"a": {"command": TRACE, "chunks": 14}})
        assert states(run.wait()) == {"a": ["succeeded"] * 14}
        assert len(bench.lines()) == 14


@pytest.mark.slow
def test_the_gnn_example_reaches_its_accuracy(on_rest, project, shared_data):
    assert accuracy_on_cora(project, shared_data("cora"), on_rest.profile()) >= 0.8

"""Progress and notices on real engines, with a loopback server and a mail program that writes to files."""

import json
import re
import shutil
import stat
import tempfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from submitter import InputError, Pipeline
from submitter.cluster import notices as sender
from submitter.store import notices
from submitter.testing import Bench, after, eventually
from tests.clusters.condor import Condor, shared_folder
from tests.clusters.slurm import Slurm
from tests.engines.slurm.test_rest import site_without_commands

SECRET, ADDRESS = "T0KEN-of-the-hook", "ada.lovelace@example.org"
SMALL = {"resources": {"slots": 1, "memory": "200M"}}
# The first frame fails while the second, in the same array, is still at work.
FRAMES = {
    "command": f"env; test {{{{ chunk.index }}}} = 1; printf '1/4\\r\\033[1m2\\033[0m/4'; {after('gate')}",
    "chunks": {"frames": "1001-1002"},
    "progress": r"^(\d)/(\d)$",
    **SMALL,
}


@pytest.fixture
def hook():
    """A chat service. It gives the `replies` in turn, and then 200. None stands for no answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
            code = server.replies.pop(0) if server.replies else 200
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if code is None:
                over.wait()
            else:
                self.send_response(code)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.replies = f"http://127.0.0.1:{server.server_port}/{SECRET}", [], []
        over = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        over.set()
        server.shutdown()


class Mailbox:
    def __init__(self, folder):
        self.folder, self.program = folder, folder / "mail"
        folder.chmod(0o777)
        self.program.write_text(
            f'#!/bin/sh\numask 0\n{{ echo "$@"; cat; }} > {folder}/$$.part\nmv {folder}/$$.part {folder}/$$.txt\n'
        )
        self.program.chmod(0o755)

    def about(self, run):
        """The news in each mail that names the run."""
        mails = [text for path in self.folder.glob("*.txt") if run.id in (text := path.read_text())]
        assert all(ADDRESS in text for text in mails)
        return sorted(re.search(rf"{run.id}\.([a-z-]*)", text)[1] for text in mails)


@pytest.fixture(scope="module")
def mailbox():
    with tempfile.TemporaryDirectory() as folder:
        yield Mailbox(Path(folder))


@pytest.fixture(scope="module")
def mailing_slurm(mailbox):
    with Slurm(EXTRA_CONF=f"MailProg={mailbox.program}") as cluster:
        yield cluster


def assert_addresses_are_private(work, *texts):
    def is_private(path):
        inside = (one for one in (path, *path.parents) if work in one.parents)
        return any(not stat.S_IMODE(one.stat().st_mode) & 0o077 for one in inside)

    shown = [path.read_text(errors="replace") for path in work.rglob("*") if path.is_file() and not is_private(path)]
    assert [text for text in (*shown, *texts) if SECRET in text or ADDRESS in text] == []


def test_a_local_run_tells_of_its_first_failure_and_of_each_end(project, hook):
    project.write("site.json", {"engine": "local", "notify": {"webhook": hook.url, "mail": ADDRESS}})
    project.pipeline({"render": FRAMES}, **{"finally": "env; cat"})
    flags = ["pipeline.json", "--engine", "site.json", "--slots", "2", "--label", "<!channel> & co", "-v"]
    outputs = [project.cli(*flags, "--dry-run"), project.cli(*flags, "--detach")]
    assert "the local engine sends no mail" in outputs[1].stderr
    run = project.latest()
    [first] = eventually(lambda: hook.bodies, "the notice of the failure")
    assert (first["event"], first["state"], first["failed"]) == ("failure", "running", ["render@1001"])
    assert first["text"].startswith(f"&lt;!channel&gt; &amp; co (run {run.id} on local) has its first failure.")
    eventually(lambda: run.status().nodes["render"].task(1).progress == 50, "the progress")
    project.write("gate", "")
    run.wait()
    eventually(lambda: hook.bodies[1:], "the notice of the end")
    hook.replies.append(500)
    run.resume()
    run.wait()
    [note] = eventually(lambda: run.status().notes, "the note")
    assert note == "The webhook notice of the run's end may not have arrived: the server answered with HTTP status 500."
    assert [(body["event"], body["state"]) for body in hook.bodies[1:]] == [("end", "failed")] * 2
    outputs.append(project.cli("status", "--json"))
    assert_addresses_are_private(project.folder / ".submit", *(done.stdout + done.stderr for done in outputs))


def test_a_notice_that_hangs_holds_nothing_up_and_a_cancel_shows_at_once(project, hook):
    hook.replies.append(None)
    profile = project.write("site.json", {"engine": "local", "notify": {"webhook": hook.url}})
    nodes = {"bad": {"command": "false"}, "a": {"command": after("gate"), **SMALL}, "b": {"command": after("never")}}
    nodes["b"]["needs"] = "a"
    pipeline = Pipeline.from_dict({"nodes": nodes, "finally": f"cat > told; {after('end')}"}, folder=project.folder)
    run = pipeline.submit(engine=profile)
    eventually(lambda: hook.bodies, "the notice of the failure")
    project.write("gate", "")
    eventually(lambda: run.status().nodes["b"].state == "running", "the next task")
    cancel = project.start("cancel")
    told = json.loads(eventually(lambda: project.lines("told"), "`finally`")[0])
    assert (told["state"], told["shown_state"], told["remaining_s"]) == ("cancelled", "cancelled", 0)
    assert [project.json("status")[key] for key in ("state", "shown_state")] == ["running", "cancelling"]
    assert " cancelling " in project.cli("status").stdout
    project.write("end", "")
    assert cancel.wait() == 0 and run.status().shown_state == "cancelled"
    assert "was cancelled after" in eventually(lambda: hook.bodies[1:], "the notice of the end")[0]["text"]


def test_each_way_for_a_webhook_to_fail_is_told_without_the_address(project, hook, monkeypatch):
    profile = project.write("site.json", {"engine": "local", "notify": {"webhook": hook.url, "events": "end"}})
    nodes = {"a": {"command": "false", "allow_failures": 1}}
    run = Pipeline.from_dict({"nodes": nodes}, folder=project.folder).submit(engine=profile)
    state = run.wait().run_state
    assert eventually(lambda: hook.bodies, "the notice")[0]["state"] == "succeeded"
    assert (notices.failed_tasks(state), notices.due(state)) == ([], [])
    hook.replies += [503, 200, 302, None]
    notice = notices.Notice("end", "webhook", "")
    assert sender._send_webhook(state, notice, hook.url) is None
    assert sender._send_webhook(state, notice, hook.url) == "the server answered with HTTP status 302."
    assert "certificate" in sender._send_webhook(state, notice, hook.url.replace("http:", "https:"))
    monkeypatch.setattr(sender, "WEBHOOK_TIMEOUT_S", 0.1)
    assert sender._send_webhook(state, notice, hook.url) == "the server gave no answer within 0.1 s."


@pytest.mark.parametrize(
    ("notify", "message"),
    [
        ({"webhook": f"hooks.example.org/{SECRET}"}, "notify.webhook: it is not a web address"),
        ({"webhook": f"https://host:{SECRET}/"}, "notify.webhook: it is not a web address"),
        ({"webhook": [f"https://host/{SECRET}"]}, "notify.webhook: it is not a web address"),
        ({"mail": f"{ADDRESS}; reboot"}, "notify.mail: it is not a mail address"),
        (f"https://host/{SECRET}", "notify: it takes the keys"),
        ({"hook": f"https://host/{SECRET}"}, "notify: it takes the keys"),
        ({"mail": True, "events": "start"}, "Give failure, end"),
        ({"events": "end"}, "names nobody"),
    ],
)
def test_a_bad_setting_is_refused_without_repeating_it(project, notify, message):
    profile = project.write("site.json", {"engine": "local", "notify": notify})
    with pytest.raises(InputError, match=message) as error:
        Pipeline.from_dict({"nodes": {"a": {"command": "true"}}}, folder=project.folder).plan(engine=profile)
    assert SECRET not in str(error.value) and ADDRESS not in str(error.value)


def check_mails(site, folder, mailbox, hook=None, *, prepare=lambda: None, is_prompt=True, **options):
    notify = {"mail": ADDRESS, **({"webhook": hook.url} if hook else {})}
    bench = Bench(replace(site, profile={"notify": notify}), folder)
    run = bench.submit({"render": {**FRAMES, "command": f"{after('start')}; {FRAMES['command']}"}}, **options)
    prepare()
    bench.open("start")
    bench.until(run, lambda status: status.nodes["render"].task(1).progress == 50, "the progress")
    assert not is_prompt or eventually(lambda: mailbox.about(run), "the mail about the failure") == ["first-failure"]
    assert not hook or eventually(lambda: hook.bodies, "the notice of the failure")[0]["failed"] == ["render@1001"]
    assert not run.status().is_final
    bench.open()
    status = bench.finish(run, "failed")
    eventually(lambda: mailbox.about(run)[1:] and not bench.left_in_queue(run), "the mail about the end")
    assert (mailbox.about(run), status.notes) == (["failed", "first-failure"], [])
    assert not hook or [body["event"] for body in hook.bodies] == ["failure", "end"]
    assert_addresses_are_private(folder / ".submit", json.dumps(status.to_json()))


@pytest.mark.cluster
@pytest.mark.parametrize("bundle", [False, True])
def test_slurm_mails_once_for_each_event(mailing_slurm, monkeypatch, project, mailbox, hook, bundle):
    check_mails(mailing_slurm.use(monkeypatch).site(), project.folder, mailbox, hook, bundle=bundle)


@pytest.mark.cluster
def test_a_refused_mail_is_told_without_the_address(mailing_slurm, monkeypatch, project, wrap):
    wrap("sbatch", 'if grep mail-user "${@: -1}" >&2; then echo "sbatch: error: Invalid mail user" >&2; exit 1; fi')
    site = mailing_slurm.use(monkeypatch).site()
    bench = Bench(replace(site, profile={"notify": {"mail": ADDRESS}}), project.folder)
    run = bench.submit({"a": {"command": "true"}})
    [note] = bench.finish(run).notes
    assert "did not take the job that sends it" in note and "--mail-user=[address]" in note
    assert_addresses_are_private(project.folder / ".submit", note)


@pytest.mark.cluster
def test_slurmrestd_mails_of_a_success(mailing_slurm, monkeypatch, project, mailbox, tmp_path):
    site = site_without_commands(mailing_slurm.use(monkeypatch), monkeypatch, tmp_path / "bin")
    bench = Bench(replace(site, profile={"notify": {"mail": ADDRESS}}), project.folder)
    run = bench.submit({"a": {"command": "true"}})
    bench.finish(run)
    assert eventually(lambda: mailbox.about(run), "the mail") == ["succeeded"]
    # With nothing to do, the run ends here, where only slurmrestd can be reached.
    again = bench.submit({"a": {"command": "true"}})
    assert eventually(lambda: mailbox.about(again), "the mail") == ["succeeded"]


@pytest.mark.cluster
def test_grid_engine_mails_once_for_each_event(sge, project, mailbox):
    with sge.configured("conf", "^mailer .*", f"mailer {mailbox.program}"):
        check_mails(sge.site(), project.folder, mailbox)


@pytest.mark.cluster
def test_htcondor_mails_once_for_each_event(monkeypatch, mailbox, hook):
    with Condor(EXTRA_CONFIG=f"SENDMAIL = {mailbox.program}") as pool, shared_folder(pool, monkeypatch) as folder:

        def hand_over():
            """The test submits as root, in the name of the pool's user."""
            shutil.chown(folder / ".submit/runs/1/notify.json", (pool.folder / "spool").owner())

        # Its workers cannot submit, so the mail about a failure waits for the array's end.
        check_mails(pool.use(monkeypatch).site(), folder, mailbox, hook, prepare=hand_over, is_prompt=False)

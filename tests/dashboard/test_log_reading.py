"""Reading, numbering and searching a log, and the routes that offer that."""

import io
import random
import re
from itertools import accumulate

import pytest

from submitter.dashboard import log_lines, log_routes, log_search
from submitter.dashboard.app import make_app
from submitter.dashboard.log_lines import LineIndex
from submitter.dashboard.log_search import find_error, search, text_finder
from submitter.dashboard.run_cache import RunCache
from submitter.store.status import NodeStatus
from submitter.views.log_file import BLOCK_BYTES, LogFile, log_tail
from submitter.views.terminal_text import Look, Terminal, shown_text
from tests.helpers import Project

TOKEN = "t" * 20
RED = Look("#800000")


def log_of(data):
    return LogFile(io.BytesIO(data))


def bar(states):
    return b"".join(b"\r\x1b[32m%3d%%\x1b[0m |#####     |" % (100 * (n + 1) // states) for n in range(states))


def read_forward(log):
    rows, window = [], None
    while not window or window.end < log.size:
        rows += (window := log.window_from(window.end if window else 0)).rows
    return rows


def read_backward(log):
    rows, window = [], None
    while not window or window.start:
        rows[:0] = (window := log.window_before(window.start if window else log.size)).rows
    return rows


def text_of(rows):
    return "".join(row.text + "\n" * row.ends_line for row in rows)


def search_all(log, find, offset, *, backward=False):
    """With no time to spend, each call takes one step."""
    while (result := search(log, find, offset, backward=backward, seconds=0)).resume is not None:
        offset = result.resume
    return result.found


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (b"10%\r20%\r100%\n", "100%"),
        (b"a Windows line\r\n", "a Windows line"),
        (b"last state\r", "last state"),
        (b"loading...\rok\n", "okading..."),
        (b"loading...\r\x1b[Kok\n", "ok"),
        (b"loading...\x1b[2K\x1b[1Gok\n", "ok"),
        (b"abcd\x1b[2D\x1b[1K", "   d"),
        (b"1/9\b\b\b2/9 a\x1b[3Cb", "2/9 a   b"),
        (b"\x1b]0;title\x07\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\x1b(B\x1b[?25l\x00\x07\ttab", "link\ttab"),
        (b"caf\xe9 \xff", "caf\ufffd \ufffd"),
        ("half é".encode()[:-1], "half "),
        (b"half \x1b[38;5", "half "),
        (b"\x1b[9999C" * 50 + b"x", " " * 1000 + "x"),
        (b"\x1b[" + b"9" * 5000 + b"mx", "x"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_line_shows_as_in_a_terminal(output, shown):
    assert shown_text(output) == shown


def test_colours_last_across_lines_overwriting_and_windows():
    terminal = Terminal()
    assert terminal.draw(b"plain\x1b[31m\rre\n") == [("re", RED), ("ain", Look())]
    assert terminal.draw(b"still\x1b[1;38;2;1;2;3;48;5;21mx\x1b[m\x1b[7my\n") == [
        ("still", RED),
        ("x", Look("#010203", "#0000ff", ("bold",))),
        ("y", Look(None, "#808080")),
    ]
    log = log_of(b"\x1b[31m" + b"red\n" * 1000 + b"\x1b[39mplain\n")
    assert [row.spans for row in log.window_from(log.size - 12).rows] == [[("red", RED)], [("plain", Look())]]


@pytest.mark.parametrize("seed", range(6))
def test_every_line_is_reached_whole_from_either_end(seed):
    """Each sample is what a task prints, and what is to be seen of it."""
    rng = random.Random(seed)
    samples = [
        lambda n: (b"\n" * (n % 400), "\n" * (n % 400)),
        lambda n: (b"line %d\r\n" % n, f"line {n}\n"),
        lambda n: (("é🎬x" * n + "\r\n").encode(), "é🎬x" * n + "\n"),
        lambda n: (b"\x1b[38;5;196mab\x1b[0m" * (n // 4) + b"\n", "ab" * (n // 4) + "\n"),
        lambda n: (bar(n) + b"\n", "100% |#####     |\n"),
        lambda n: (b"\n\rinner 5%\x1b[A" * n + b"\n\rinner 9%\n", "\ninner 9%\n"),
    ]
    output, shown = zip(*(rng.choice(samples)(rng.randrange(1, 4000)) for _ in range(16)), strict=True)
    log = log_of(b"".join(output))
    rows = read_forward(log)
    assert text_of(rows) == "".join(shown)
    assert [(row.start, row.spans) for row in read_backward(log)] == [(row.start, row.spans) for row in rows]
    for row in rng.sample(rows, 10):
        assert log.window_from(rng.randrange(row.start, row.end)).rows[0].spans == row.spans


def test_a_growing_log_reads_as_it_does_once_finished():
    rng, rows, resume = random.Random(0), [], 0
    data = "é🎬".encode() * 3000 + b"\n" + bar(900) + b"\r\n\x1b[31mred\nend"
    for size in [*sorted(rng.sample(range(len(data)), 60)), len(data)]:
        window = (log := log_of(data[:size])).window_from(resume)
        rows, resume = [row for row in rows if row.start < window.start] + window.rows, log.piece_start(window.end)
        assert "\ufffd" not in text_of(rows)
    assert text_of(rows) == "é🎬" * 3000 + "\n100% |#####     |\nred\nend"


@pytest.mark.parametrize("unit", [b"a short line\n", b"x", b"\x00"])
def test_the_middle_of_a_huge_log_is_opened_without_reading_the_rest(unit):
    class Endless(io.RawIOBase):
        position = bytes_read = 0

        def seek(self, offset, whence=0):
            self.position = 1 << 40 if whence else offset
            return self.position

        def read(self, count):
            self.bytes_read += count
            return (unit * (count // len(unit) + 2))[self.position % len(unit) :][:count]

    log = LogFile(file := Endless())
    assert log.window_from(1 << 39).rows[0].start > (1 << 39) - 2 * BLOCK_BYTES
    assert LineIndex().line_at(log, 1 << 39, seconds=0) is None
    assert search(log, find_error, 1 << 39, backward=True, seconds=0).resume < 1 << 39
    assert file.bytes_read < 2 << 20


def test_the_tail(tmp_path):
    (path := tmp_path / "log").write_bytes(b"early\nstart\n" + bar(9000) + b"\n\x1b[31mbroken\x1b[0m\n")
    assert log_tail(path, 3) == "start\n100% |#####     |\nbroken"
    assert log_tail(path, 3, max_characters=7) == "…broken"
    assert log_tail(tmp_path / "missing") == log_tail(tmp_path) == ""


def test_lines_and_offsets_agree_as_the_log_grows_and_is_overwritten(monkeypatch):
    monkeypatch.setattr(log_lines, "STEP_BYTES", 300)
    rng, index = random.Random(0), LineIndex()
    first, second = ([b"x" * rng.choice([0, 0, 9, 299, 900]) + b"\n" for _ in range(200)] for _ in range(2))
    for lines in (first[:50], first, second[:20], second):
        log, starts = log_of(b"".join(lines)), [0, *accumulate(map(len, lines))]
        for number in rng.sample(range(len(lines)), len(lines)):
            assert index.start_of(log, number + 1, 60) == starts[number]
            assert index.line_at(log, starts[number + 1] - 1, 60) == number + 1
        assert index.start_of(log, len(lines) + 1, 60) == index.start_of(log, 10**9, 60) == log.size


def test_search_finds_what_is_shown_in_both_directions(monkeypatch):
    monkeypatch.setattr(log_search, "STRETCH_BYTES", 2 * BLOCK_BYTES)
    filler = b"nothing here\n" * 2000
    parts = [b"Lost frame\n", filler, b"\x1b[1mlost\x1b[0m frame\n", b"lost frame\r\x1b[K\n", filler, b"LOST FRAME"]
    log, starts, find = log_of(b"".join(parts)), [0, *accumulate(map(len, parts))], text_finder("lost frame")
    assert [search_all(log, find, at) for at in (0, 1, starts[2] + 1, starts[5] + 1)] == [0, starts[2], starts[5], None]
    backward = [search_all(log, find, at, backward=True) for at in (10**14, starts[5], starts[2], 1, 0)]
    assert backward == [starts[5], starts[2], 0, 0, None]
    assert search_all(log, text_finder("Lost frame"), 1) is None
    assert search_all(log, text_finder("lost.*"), 0) is None
    assert search_all(log_of("a\nÉCHEC\n".encode()), text_finder("échec"), 0) == 2


def test_a_match_across_the_rows_of_a_huge_line_is_found_once(monkeypatch):
    monkeypatch.setattr(log_search, "STRETCH_BYTES", 2 * BLOCK_BYTES)
    for at in range(2 * BLOCK_BYTES - 8, 2 * BLOCK_BYTES + 2):
        log, find = log_of(b"x" * at + b"needle" + b"x" * 30_000), text_finder("needle")
        assert search_all(log, find, 0) == search_all(log, find, log.size, backward=True) == log.piece_start(at)
        assert search_all(log, find, log.piece_start(at) + 1) is None


ERRORS = """\
00:00:12  1204MB ERROR   |  [texturesys] could not read
ValueError: bad shape
ERROR: 0 frames were written
ERROR 10.0.0.7 does not answer
main.c:3:5: error: expected ';'
[12:00:01.5][error] no images
Error in library(x) : there is no package
error[E0308]: mismatched types
level=error msg=gone
{"level":"error"}
./a: error while loading shared libraries
fatal: not a git repository
FATAL cannot go on
Traceback (most recent call last):
Exception in thread "main"
thread 'main' panicked at src/main.rs
line 3: 4242 Killed  render
CUDA out of memory.
Segmentation fault (core dumped)
bash: blendr: command not found"""
NO_ERRORS = """\
0 errors, 2 warnings
epoch 3 train_error: 12 error=0.5 mean error: 0.03
RMS ERROR: 1.5
Error rate 2%
loading /src/error.py with -Werror --on-error: stop
{"error": null}
ERROR_LOG=/tmp/a ERRORS 0 FAILED: 0
last error: none
no error: all is well
a nonfatal: warning"""


def test_what_looks_like_an_error():
    assert [line for line in ERRORS.splitlines() if find_error(line.encode()) is None] == []
    assert [line for line in NO_ERRORS.splitlines() if find_error(line.encode()) is not None] == []


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("logs"))
    retried = r"printf '<script>\033[31m\377 attempt %s\r\n' $SUBMIT_ATTEMPT; seq 60000; [ $SUBMIT_ATTEMPT = 2 ]"
    nodes = {
        "retried": {"command": retried, "retries": 1, "chunks": ['a"b/é']},
        "roles": {"roles": {"worker": {"command": "echo rank $SUBMIT_RANK", "count": 2}}},
        "batch": {"command": "echo frames {{ batch.items }}", "chunks": {"frames": "1-3"}, "batch": 3},
        "image": {"command": "echo '<svg xmlns=\"http://www.w3.org/2000/svg\"/>' > {{ out }}/plot.svg"},
        "silent": {"command": "true"},
        "linked": {"command": "echo replaced"},
    }
    project.pipeline(nodes)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_STATE_HOME"):
            patch.setenv(name, str(project.folder / "home"))
        for _ in range(2):
            project.run("--engine", "local", "--slots", 4)
    return project


@pytest.fixture
def client(ran):
    return make_app(str(ran.folder / ".submit"), TOKEN).test_client()


@pytest.fixture
def get(client):
    def get(route, headers=(), **query):
        return client.get(f"/api/runs/1/log{route}", query_string={"token": TOKEN, **query}, headers=dict(headers))

    return get


def first_row(reply):
    return "".join(span["text"] for span in reply.json["rows"][0]["spans"])


def test_attempts_roles_and_batches(get):
    assert first_row(get("/rows", node="retried", **{"from": 0})) == "<script>\ufffd attempt 2"
    assert first_row(get("/rows", node="retried", attempt=1, before=30)) == "<script>\ufffd attempt 1"
    assert first_row(get("/rows", node="roles", role="worker.1")) == "rank 1"
    assert first_row(get("/rows", node="batch@3")) == "frames 1 2 3"
    assert get("/size", node="silent").json == {"size": 0, "may_grow": False, "attempt": 1, "attempts": 1}
    offset = get("/line", node="retried", line=50_001).json["offset"]
    assert get("/search", node="retried", text="50000").json["found"] == offset
    assert get("/line", node="retried", offset=offset).json["line"] == 50_001


def test_a_reused_task_has_the_log_of_the_run_that_did_it(client, ran):
    assert ran.latest().status().nodes["batch"].reused == 3
    assert first_row(client.get(f"/api/runs/2/log/rows?node=batch@2&token={TOKEN}")) == "frames 1 2 3"


def test_the_task_page_shows_images_and_what_needs_attention(client, monkeypatch):
    real_task = NodeStatus.task
    monkeypatch.setattr(NodeStatus, "task", lambda *args: real_task(*args)._replace(attention="It is <slow>."))
    page = client.get(f"/runs/1/task?node=image&token={TOKEN}").text
    assert "It is &lt;slow&gt;." in page
    assert re.search(r"<img [^>]*plot\.svg", page)


def test_the_released_route_gives_the_raw_text(get, ran):
    data = ran.latest().log_path("retried").read_bytes()
    start = len(data) - (256 << 10)
    assert get("", node="retried").json == {"text": data[start:].decode(), "start": start, "end": len(data)}
    assert get("", node="retried", offset=8).json["text"].startswith("\x1b[31m\ufffd attempt 2\r\n1\n")
    assert get("", node="retried", offset=10**9).json == {"text": "", "start": len(data), "end": len(data)}


def test_a_download_is_the_file_as_an_attachment(get, ran):
    with get("/download", node="retried", attempt=1) as reply:
        assert reply.is_streamed
        assert reply.data == ran.latest().log_path("retried", attempt=1).read_bytes()
        assert reply.headers["Content-Disposition"] == "attachment; filename=retried_ab_e_attempt_1.log"
        assert (reply.mimetype, reply.headers["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")
    with get("/download", {"Range": "bytes=1-6"}, node="retried") as reply:
        assert reply.data == b"script"
    assert get("/download", node="silent").data == b""


def test_a_link_out_of_the_work_folder_reads_as_an_empty_log(get, ran):
    (path := ran.latest().log_path("linked")).unlink()
    path.symlink_to(ran.write("outside.txt", "hidden words\n"))
    assert get("/rows", node="linked").json["rows"] == []
    assert get("/search", node="linked", text="hidden").json["found"] is None
    assert get("/download", node="linked").data == b""


def test_the_run_is_not_locked_during_a_search(get, monkeypatch):
    opened, was_locked, real_open = [], [], RunCache.open

    def open_run(cache, run_id):
        with real_open(cache, run_id) as cached:
            opened.append(cached)
        return real_open(cache, run_id)

    monkeypatch.setattr(RunCache, "open", open_run)
    monkeypatch.setattr(log_routes, "find_error", lambda _: was_locked.append(opened[0].lock.locked()))
    assert get("/search", node="retried", errors=1).json["found"] is None
    assert set(was_locked) == {False}


@pytest.mark.parametrize(
    ("route", "query", "message"),
    [
        ("/rows", {"from": 1, "before": 2}, "cannot be used together"),
        ("/rows", {"before": "-1"}, "whole number"),
        ("/rows", {"attempt": 2}, "It has had 1."),
        ("/rows", {"role": "../x"}, "It has worker.0, worker.1."),
        ("/line", {"line": 0}, "Give `line`, from 1"),
        ("/search", {}, "Give either `text` or `errors=1`"),
        ("/search", {"text": "x" * 501}, "at most 500"),
    ],
)
def test_bad_requests_say_what_to_give(get, route, query, message):
    assert message in get(route, node="roles", **query).json["error"]

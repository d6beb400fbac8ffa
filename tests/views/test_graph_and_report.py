import csv
import subprocess
import sys
import time
from xml.etree import ElementTree

from .conftest import MARKUP, program


def texts(svg):
    return ["".join(element.itertext()) for element in ElementTree.fromstring(svg).iter()]


def test_graphs_keep_names_as_text(project, failed_run):
    drawn = subprocess.check_output(
        [program("dot"), "-Tsvg"], input=project.cli("graph", "pipeline.json").stdout, text=True
    )
    assert {MARKUP, "2 tasks", "each"} <= set(texts(drawn))
    assert f"{MARKUP}: 1 succeeded, 1 failed" in texts(project.cli("graph", failed_run, "--format", "svg").stdout)
    mermaid = project.cli("graph", "--format", "mermaid").stdout
    assert ('n1["#60;img src#61;x' in mermaid, "n0 --> n1" in mermaid, "n1 -. each .-> n2" in mermaid) == (True,) * 3


def test_the_csv_has_a_row_per_task_and_no_formula(project, failed_run):
    project.cli("report", "--csv", "tasks.csv")
    rows = list(csv.DictReader(project.lines("tasks.csv")))
    assert [row["item"] for row in rows] == ["", "'=1+1", "'@x", "'=1+1", "'@x"]
    assert rows[2]["attempts"] == "2"
    assert float(rows[0]["elapsed_s"]) == round(float(rows[0]["ended"]) - float(rows[0]["started"]), 3)
    assert "cannot be written" in project.cli("report", "--csv", "absent/x.csv", code=2).stderr


def test_the_report_says_what_would_have_fitted_and_finds_the_critical_path(project):
    hog = [sys.executable, "-c", "bytearray(b'x') * (1000 << 20)"]
    nodes = {
        "hog": {"command": hog, "ram": "none"},
        "idle": {"command": "true", "needs": "hog", "cpu": "intensive", "ram": "extreme"},
        "last": {"command": "true", "needs": ["hog", "idle"]},
    }
    project.pipeline(nodes)
    project.run("--slots", 8)
    report = project.json("report")
    fits = {node["node"]: node["fits"] for node in report["nodes"]}
    assert (fits["idle"]["cpu"], fits["idle"]["ram"], fits["hog"]["ram"]) == ("none", "normal", "intensive")
    assert fits["hog"]["resources"]["memory"] == "1300M"
    assert [step["node"] for step in report["critical_path"]] == ["hog", "idle", "last"]
    assert "of 16G cpu none, ram normal; or slots 1, memory 100M" in " ".join(project.cli("report").stdout.split())


def test_the_time_before_a_resume_is_no_wait_in_the_queue(project):
    project.pipeline({"a": {"command": "true"}})
    created = project.run("--paused")["created"]
    resumed = time.time()
    project.cli("resume")
    assert project.json("report")["critical_path"][0]["ready"] >= resumed - created

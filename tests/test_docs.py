import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from submitter import Pipeline
from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_example(project):
    project.write("pipeline.yaml", blocks("README.md", "yaml")[0])
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shown = subprocess.check_output(
        ["bash", "-ec", blocks("README.md", "sh")[1]], cwd=project.folder, env=env, text=True
    )
    assert "frame 1008 on" in shown
    assert "8 reused" in shown


def test_the_python_example(project):
    subprocess.run([sys.executable, "-c", blocks("docs/commands.md", "python")[0]], cwd=project.folder, check=True)


def test_the_reference_pipeline_plans_with_the_reference_profile(project):
    for name in ("init.py", "photos"):
        project.write(name, "")
    pipeline = Pipeline.load(project.write("p.yaml", blocks("docs/pipeline.md", "yaml")[0]))
    plan = pipeline.plan(engine=project.write("site.yaml", blocks("docs/profiles.md", "yaml")[0]))
    assert [(node["tasks"], node["features"]) for node in plan["nodes"]] == [
        (1, []),
        (3, []),
        (3, ["cuda16G"]),
        (1, []),
    ]


def test_the_host_example(project):
    project.cli("host", input=blocks("docs/hosts.md", "json")[0])
    project.cli("wait")
    assert project.cli("logs", "blur", 1).stdout == "blurring frame 1002\n"

import ast
import re
import shlex

import click
import pytest
import yaml

from submitter import Pipeline
from submitter.cli.group import commands
from submitter.hosts import read_graph
from tests.helpers import REPOSITORY
from tests.manual import PAGES, blocks, play

PROFILE_KEYS = {"engine", "levels", "options", "node_types", "ceiling", "bundle"}


def each_page(having=None):
    pages = [page for page in PAGES if having is None or any(map(having, blocks(page)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def visible_commands(group=commands):
    context = click.Context(group)
    for name in group.list_commands(context):
        if not (command := group.get_command(context, name)).hidden:
            yield name, command
            if isinstance(command, click.Group):
                yield from ((f"{name} {inner}", found) for inner, found in visible_commands(command))


def flags_of(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page(lambda block: block.is_played and not block.on_slurm)
def test_examples_run(page, project):
    play(page, project, on_slurm=False)


@pytest.mark.cluster
@each_page(lambda block: block.on_slurm)
def test_examples_run_on_slurm(page, project, slurm):
    play(page, project, on_slurm=True)
    assert slurm.history(project.latest())


@each_page(lambda block: block.language in ("yaml", "json", "python"))
def test_files_that_no_example_runs_are_valid(page, project):
    for name in ("init.py", "photos", "job.j2"):
        project.write(name, "")
    played = "".join(block.text for block in blocks(page) if block.is_played)
    for block in blocks(page):
        if block.language == "python":
            ast.parse(block.text)
        elif block.language in ("yaml", "json") and not (block.file_name and block.file_name in played):
            check_file(yaml.safe_load(block.text), project)


def check_file(data, project):
    """Other programs' files, and our own output, need only parse."""
    keys = set(data) if isinstance(data, dict) else set()
    if "project" in keys:
        read_graph(data)
    elif "nodes" in keys and "run" not in keys:
        Pipeline.load(project.write("example.json", data)).plan(engine="slurm", warn=print)
    elif keys & PROFILE_KEYS and "run" not in keys:
        profile = project.write("site.json", {"engine": "slurm", **data})
        Pipeline.load(project.pipeline({"a": {"command": "true"}})).plan(engine=profile, warn=print)


@each_page(lambda block: block.language == "sh")
def test_commands_that_are_only_shown_have_such_flags(page):
    known = dict(visible_commands())
    script = "".join(block.text for block in blocks(page) if block.language == "sh").replace("\\\n", "")
    for line in re.findall(r"^submit (.*)", script, re.MULTILINE):
        words = shlex.split(line, comments=True)
        assert words[0] in known or "." in words[0], line
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert used <= flags_of(known.get(words[0], known["run"])), line


def test_every_command_and_flag_is_in_the_manual():
    texts = [page.read_text() for page in PAGES]
    missing = []
    for name, command in visible_commands():
        mention = "submit PIPELINE" if name == "run" else f"submit {name}"
        words = set(re.findall(r"--[\w-]+", "".join(text for text in texts if mention in text)))
        missing += [f"{mention} {flag}" for flag in flags_of(command) - words]
        missing += [] if any(mention in text for text in texts) else [mention]
    assert missing == []


def test_troubleshooting_quotes_real_messages():
    files = [path for folder in ("submitter", "plugins") for path in (REPOSITORY / folder).rglob("*.py")]
    source = "".join(path.read_text() for path in files)
    first_cells = re.findall(r"^\| (`[^|]*`) \|", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    phrases = [phrase.strip() for cell in first_cells for phrase in re.split("[`…]", cell)]
    assert len(first_cells) > 20
    assert [phrase for phrase in phrases if phrase not in source] == []


def test_the_reference_pipeline_plans_with_the_reference_profile(project):
    def first_yaml(name):
        texts = (block.text for block in blocks(REPOSITORY / "docs" / f"{name}.md") if block.language == "yaml")
        return project.write(f"{name}.yaml", next(texts))

    for name in ("init.py", "photos"):
        project.write(name, "")
    plan = Pipeline.load(first_yaml("pipeline")).plan(engine=first_yaml("profiles"))
    assert [(node["tasks"], node["features"]) for node in plan["nodes"]] == [
        (1, []),
        (3, []),
        (3, ["cuda16G"]),
        (1, []),
    ]

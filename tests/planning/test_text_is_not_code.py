"""Neither Jinja2 nor planning ever evaluates a pipeline's text, and a site's template reaches no Python object."""

import socket

import pytest

from submitter import InputError, Pipeline

TEMPLATES = {
    "slurm": "slurm/job.sh.j2",
    "slurm-rest": "slurm/job.sh.j2",
    "sge": "sge/job.sh.j2",
    "htcondor": "htcondor/job.sh.j2",
}
EXPRESSION = "{{6007*7001}}{%print(6007*7001)%}"
PRODUCT = str(6007 * 7001)


@pytest.fixture
def profile(project, monkeypatch):
    """Return a function that writes a profile for a scheduler that is not installed."""
    monkeypatch.setenv("PATH", "")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))

        def write(engine, template=None):
            options = {"url": f"http://127.0.0.1:{not_listening.getsockname()[1]}"} if engine == "slurm-rest" else {}
            if template:
                options["templates"] = {TEMPLATES[engine]: project.write("own.j2", template).name}
            return project.write("site.json", {"engine": engine, "options": options})

        yield write


def dry_run(project, profile, text="x"):
    """Make a dry run of a pipeline that has `text` in every place that takes text."""
    value = "{{ params.p }}"
    node = {"command": f"echo {value}", "setup": value, "wrapper": [value], "env": {"A": value}, "outputs": value}
    node |= {"type": text, "chunks": [text]}
    data = {"name": text, "params": {"p": text}, "nodes": {text: node}, "finally": [value], "metadata": {text: text}}
    folder = project.folder / text
    folder.mkdir(exist_ok=True)
    return Pipeline.from_dict(data, folder=folder).dry_run(engine=profile, label=text, warn=str)


@pytest.mark.parametrize("engine", ["local", *TEMPLATES])
def test_a_dry_run_shows_an_expression_as_text(project, profile, engine):
    shown = dry_run(project, profile(engine), EXPRESSION)
    assert EXPRESSION in shown
    assert PRODUCT not in shown


@pytest.mark.parametrize("engine", TEMPLATES)
def test_a_sites_template_gets_an_expression_as_text(project, profile, engine):
    shown = dry_run(project, profile(engine, "folder <{{ job.folder.path }}> {{ job }}"), EXPRESSION)
    assert f"folder <{project.folder / EXPRESSION}/" in shown
    assert PRODUCT not in shown


@pytest.mark.parametrize(
    "template",
    [
        "{{ job.__class__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ job | attr('__init__') }}",
        "{{ '{0.__class__}'.format(job) }}",
        "{{ ('{0.__class__}' | attr('format'))(job) }}",
        "{{ options.templates.clear() }}",
        "{% include '../setup.cfg' %}",
        "{% include 'slurm/job.sh.j2' %}",
        "{{ 1 / 0 }}",
    ],
)
def test_a_template_that_breaks_the_sandbox_rules_is_refused(project, profile, template):
    with pytest.raises(InputError, match="cannot be rendered"):
        dry_run(project, profile("slurm", template))


@pytest.mark.parametrize(("template", "message"), [("\n{% if %}", "Expected an"), ("\n{{ 1 | qoute }}", "'quote'")])
def test_a_templates_syntax_is_checked_at_planning(profile, template, message):
    with pytest.raises(InputError, match=f"(?s)own.j2: line 2: .*{message}"):
        Pipeline.from_dict({"nodes": {"a": {"command": "x"}}}).plan(engine=profile("slurm", template))


@pytest.mark.parametrize("text", ["{{ 1 + 1 }}", "{{ params.p.upper() }}", "{{ out.__class__ }}", "{{ out | upper }}"])
def test_a_placeholder_is_a_name_and_no_expression(text):
    with pytest.raises(InputError, match=r"unknown (placeholder|parameter)"):
        Pipeline.from_dict({"params": {"p": "x"}, "nodes": {"a": {"command": text}}}).plan()


@pytest.mark.parametrize("engine", ["local", *TEMPLATES])
def test_planning_runs_nothing(project, profile, engine, monkeypatch):
    monkeypatch.chdir(project.folder)
    shell = "$(: > ran)`: > ran`"
    project.write(shell, "")
    node = {"command": shell, "setup": shell, "wrapper": shell, "inputs": shell, "outputs": shell, "env": {"A": shell}}
    nodes = {shell: node, "listed": {"command": [shell], "chunks": {"from": shell}}}
    assert Pipeline.from_dict({"nodes": nodes, "finally": shell}).dry_run(engine=profile(engine), warn=str)
    assert {path.name for path in project.folder.iterdir()} == {shell, "site.json"}

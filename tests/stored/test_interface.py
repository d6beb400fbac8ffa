"""`interface.txt` lists what programs may rely on. Lines are added, and never changed or removed."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import click

from submitter import Pipeline
from submitter.cli.group import commands
from submitter.dashboard.app import make_app
from submitter.engine import RunFolder
from tests.helpers import REPOSITORY

MODULES = ["submitter", *(f"submitter.{name}" for name in ("engine", "testing", "stage", "hosts", "commands"))]
MODULES += ["submitter_plugins.stages.table", "submitter_plugins.stages.transport"]
MODULES += ["submitter_plugins.stages.loader"]
SINGLE_NAMES = {
    "submitter_plugins.stages.table.server": ["serve_tables"],
    "submitter_plugins.stages.table.client": ["TableClient"],
    "submitter_plugins.stages.gcn.trainer": ["Trainer"],
    "submitter_plugins.stages.gcn.network": ["Network"],
    "submitter_plugins.stages.ctr.trainer": ["ClickTrainer"],
}


def arguments(name, function):
    yield name
    if not callable(function) or not getattr(function, "__module__", "").startswith("submitter"):
        return
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_KEYWORD and "Unpack" in str(parameter.annotation):
            keys = get_args(get_type_hints(function)[parameter.name])[0].__annotations__
            yield from (f"{name}({key}=)" for key in keys)
        elif parameter.kind == parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}=)"
        elif parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({position}: {parameter.name})"


def members(name, kind, only=None):
    own = [base for base in kind.__mro__ if base.__module__.startswith("submitter")]
    fields = {field for base in own for field in inspect.get_annotations(base)}
    for member in only or fields.union(*map(vars, own)):
        if not member.startswith(("_", "test_", "model_", "pytest", "from_json")):
            yield from arguments(f"{name}.{member}", getattr(kind, member, None))
    if "__init__" in vars(kind) and (only is None or kind.__name__ == "Pipeline"):
        yield from arguments(name, kind.__init__)


def documented():
    """The classes of which only the members that the manual names are public."""
    rows = re.findall(r"^\| `(\w+)` \| (`.*)", (REPOSITORY / "docs/python.md").read_text(), re.MULTILINE)
    return {name: re.findall(r"`(\w+)`", cell) for name, cell in rows if name != "TaskStatus"}


def python_names():
    for path in (*MODULES, *SINGLE_NAMES):
        module = import_module(path)
        for name in SINGLE_NAMES.get(path) or module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield f"{path}.{name}"
                yield from members(f"{path}.{name}", value, documented().get(name))
            else:
                yield from arguments(f"{path}.{name}", value if inspect.isfunction(value) else None)


def flags(name, command):
    yield name
    yield from (f"{name} {flag}" for option in command.params for flag in option.opts if flag.startswith("-"))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for inner in command.list_commands(context):
            yield from flags(f"{name} {inner}", command.get_command(context, inner))


def routes():
    for rule in make_app("", "token").url_map.iter_rules():
        if rule.rule.startswith(("/api/", "/metrics")):
            start, _, choices = rule.rule.partition("<any(")
            for method in rule.methods - {"HEAD", "OPTIONS"}:
                yield from (f"{method} {start}{choice}" for choice in choices.partition(")")[0].split(", "))


def test_the_interface_is_the_listed_one():
    listed = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    today = {*python_names(), *flags("submit", commands), *routes()}
    assert sorted(listed - today) == [], "programs rely on these"
    assert sorted(today - listed) == [], "list these, if they are to be kept for good"


def test_what_the_manual_names_exists(project):
    project.pipeline({"a": {"command": "true"}})
    project.run()
    run = project.latest()
    examples = {"Pipeline": Pipeline(), "Run": run, "Status": run.status()}
    examples["NodeStatus"] = run.status().nodes["a"]
    examples |= {"PlannedNode": run.status().plan.nodes[0], "RunFolder": RunFolder("runs/1")}
    assert documented().keys() == examples.keys()
    assert [name for kind, names in documented().items() for name in names if not hasattr(examples[kind], name)] == []

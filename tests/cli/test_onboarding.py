import json
import os

import jsonschema
import pytest
import yaml

from tests.helpers import REPOSITORY, STUDIO


def results(project, *args, code=0):
    checks = project.json("doctor", *args, code=code)["checks"]
    assert not list(project.folder.glob(".submit*"))
    return {check["check"]: check for check in checks}


def test_init_writes_a_working_pipeline_with_its_schema_and_overwrites_nothing(project):
    assert project.cli("init", "demo").stdout == "demo/pipeline.json\n"
    pipeline = json.loads((project.folder / "demo/pipeline.json").read_text())
    jsonschema.validate(pipeline, json.loads((project.folder / "demo" / pipeline["$schema"]).read_text()))
    project.cli("demo/pipeline.json")
    assert project.lines("demo/.submit/latest/gather/all.txt") == ["Hello, Earth!", "Hello, Mercury!", "Hello, Venus!"]
    assert "exists already" in project.cli("init", "demo", "--example", "gnn", code=2).stderr
    assert "Did you mean 'gnn'?" in project.cli("init", "other", "--example", "gn", code=2).stderr


def test_the_gnn_starter_is_the_example(project):
    project.cli("init", "--example", "gnn")
    written = json.loads((project.folder / "pipeline.json").read_text())
    assert written == {
        "$schema": written["$schema"],
        **json.loads((REPOSITORY / "examples/gnn/pipeline.json").read_text()),
    }


def test_doctor_and_a_profile_for_this_machine(project):
    project.cli("init", "--profile", env={**os.environ, "PATH": "/nowhere"})
    assert {check["result"] for check in results(project, "--engine", "profile.yaml").values()} == {"ok"}


def test_doctor_names_missing_commands(project):
    assert "sbatch" in project.cli("doctor", "--engine", "slurm", env={**os.environ, "PATH": "/nowhere"}, code=1).stdout


def test_a_profile_overrides_a_template_and_adds_and_drops_directives(project):
    project.pipeline({"a": {"command": "true"}})
    project.write(
        "site/job.j2",
        '{% extends "default/slurm/job.sh.j2" %}{% block before_start %}echo {{ job.name }}\n{% endblock %}',
    )
    options = {"templates": {"slurm/job.sh.j2": "job.j2"}, "directives": ["--qos=long"], "drop_directives": ["--nodes"]}
    profile = project.write("site/profile.json", {"engine": "slurm", "options": options})
    dry_run = ("pipeline.json", "--engine", profile, "--dry-run")
    script = project.cli(*dry_run, env={"PATH": ""}).stdout
    assert ["echo pipeline.a." in script, "#SBATCH --qos=long" in script, "--nodes" in script] == [True, True, False]
    project.write("site/job.j2", "\n{% if %}")
    assert "job.j2: line 2" in project.cli(*dry_run, code=2).stderr
    project.write("site/job.j2", "{{ job.nmae }}")
    assert "nmae" in project.cli(*dry_run, env={"PATH": ""}, code=2).stderr


@pytest.mark.cluster
class TestOnSlurm:
    def test_the_written_profile_describes_the_site_and_passes_the_doctor(self, project, slurm):
        project.cli("init", "--profile", "--engine", "slurm")
        text = (project.folder / "profile.yaml").read_text()
        assert "gpu02: 16 slots, 62.5G, 2 GPUs, features gpu cuda8G cuda16G, queue main" in text
        assert yaml.safe_load(text)["ceiling"] == {"memory": "64000M"}
        found = results(project, "--engine", "profile.yaml")
        assert {check["result"] for check in found.values()} == {"ok"}
        assert {
            "commands",
            "shared folder",
            "workers' Python",
            "submission from workers",
            "limits",
            "levels",
        } < found.keys()
        assert slurm.queue() == []

    def test_a_level_that_fits_no_host(self, project, slurm):
        profile = project.write("p.yaml", (REPOSITORY / STUDIO).read_text().replace("cuda16G", "cuda80G"))
        levels = results(project, "--engine", profile)["levels"]
        assert (levels["result"], levels["detail"].partition(":")[0]) == ("warning", "gpu intensive, gpu extreme")

    @pytest.mark.parametrize(
        ("options", "check", "result", "detail"),
        [
            ({"python": "/nowhere/python"}, "workers' Python", "failed", "/nowhere/python: No such file"),
            ({"setup": ["PATH=$PWD/../../../../no-sbatch:$PATH"]}, "submission from workers", "warning", "denied"),
            ({"directives": ["--input=/nowhere/input"]}, "shared folder", "failed", "left nothing"),
            ({"reservation": "absent"}, "small job", "failed", "reservation"),
        ],
    )
    def test_what_does_not_work(self, project, slurm, options, check, result, detail):
        project.write("no-sbatch/sbatch", "#!/bin/sh\necho denied >&2; exit 1").chmod(0o755)
        profile = project.write("p.json", {"engine": "slurm", "options": options})
        found = results(project, "--engine", profile, code=int(result == "failed"))[check]
        assert (found["result"], detail in found["detail"], bool(found["fix"])) == (result, True, True)
        assert slurm.queue() == []

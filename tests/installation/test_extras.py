import shlex
import sys

import pytest

from submitter import registry


def test_the_hint_names_one_extras_requirements_and_never_our_own_name(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: name == "pip")
    words = shlex.split(registry.install_hint("dashboard").removeprefix("Install the dashboard extra: "))
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert [word.partition(">=")[0] for word in words[4:]] == [
        "flask",
        "pillow",
        "prometheus-client",
        "pygraphviz",
        "waitress",
    ]


@pytest.mark.parametrize(
    ("installer", "command"),
    [
        ("uv\n", ["uv", "pip", "install", "--python", sys.executable]),
        ("pip\n", ["pip", "--python", sys.executable, "install"]),
    ],
)
def test_an_environment_without_pip(monkeypatch, tmp_path, installer, command):
    record = tmp_path / "dag_submitter-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: dag-submitter\nRequires-Dist: mpi4py>=4 ; extra == 'mpi'\n")
    (record / "INSTALLER").write_text(installer)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "pip", None)
    assert registry.install_hint("mpi") == f"Install the mpi extra: {shlex.join([*command, 'mpi4py>=4'])}"

"""Reads the manual's pages, and plays their examples. docs/contributing.md says what each kind of block means."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    on_slurm: bool
    file_name: str | None

    @property
    def is_program(self):
        return self.language == "python" and bool(re.search(r"^from submitter import", self.text, re.MULTILINE))

    @property
    def is_played(self):
        return self.language == "console" or self.is_program


def blocks(page):
    for note, language, text in _BLOCK.findall(page.read_text()):
        named = re.match(r"(?:# |save as )(\w+\.\w+)\n", f"{note}\n" if note else text)
        yield Block(language, textwrap.dedent(text), note == "on Slurm", named and named[1])


def play(page, project, *, on_slurm):
    for block in blocks(page):
        if block.file_name:
            project.write(block.file_name, block.text)
        elif block.is_played and block.on_slurm == on_slurm:
            if block.is_program:
                _run([sys.executable, "-c", block.text], project)
            else:
                for step in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                    _play_step(project, *step.splitlines())


def _play_step(project, command, *expected):
    code = re.search(r"# exits (\d+)$", command)
    shown = _run(["bash", "-ec", command], project, int(code[1]) if code else 0)
    lines = (" ".join(line.split()) for line in shown.splitlines())
    for wanted in expected:
        pattern = ".*".join(re.escape(part.strip()) for part in " ".join(wanted.split()).split("..."))
        assert any(re.fullmatch(pattern, line) for line in lines), f"{command} did not print {wanted!r}:\n{shown}"


def _run(argv, project, code=0):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        argv, cwd=project.folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == code, f"{argv[-1]}\n{done.stdout}"
    return done.stdout

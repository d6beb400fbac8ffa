import os
import re
import shlex
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow


def trace_blender(example, monkeypatch):
    """Put a script in front of Blender that notes the arguments of each process."""
    script = f'#!/bin/bash\necho "$*" >> trace\nexec {shlex.quote(shutil.which("blender"))} "$@"\n'
    wrapper = example.write("bin/blender", script)
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


def blender_processes(example):
    return sorted(
        re.search(r"(sh\d+)/#### -s (\d+) -e (\d+)", line).expand(r"\1/\2-\3") for line in example.take_trace()
    )


def movie_lengths(example):
    probe = ["ffprobe", "-v", "error", "-count_frames", "-show_entries", "stream=nb_read_frames", "-of", "csv=p=0"]
    return {movie.stem: int(subprocess.check_output([*probe, movie])) for movie in example.folder.glob("movies/*")}


def frame_times(example):
    return {f"{path.parent.name}/{path.stem}": path.stat().st_mtime_ns for path in example.folder.glob("frames/*/*")}


def test_shots_are_rendered_in_batches_and_frames_are_redone(example, monkeypatch):
    example.copy("shots", "blender", "ffmpeg", "ffprobe")
    # Through a shell, because Blender starts relative paths from $PWD.
    subprocess.run("blender -b --factory-startup -P make_scenes.py", shell=True, cwd=example.folder, check=True)
    trace_blender(example, monkeypatch)

    assert len(example.submit()) == 12 + 2
    assert blender_processes(example) == ["sh010/1001-1004", "sh010/1005-1008", "sh020/1003-1006"]
    assert movie_lengths(example) == {"sh010": 8, "sh020": 4}

    # These frames were in different batches, and the other shot has frames of the same numbers.
    before, redone = frame_times(example), {"sh010/1004", "sh010/1005"}
    assert example.submit("--redo", "render@sh010/1004-1005") == {"movie@sh010", *(f"render@{f}" for f in redone)}
    assert blender_processes(example) == ["sh010/1004-1005"]
    assert {frame for frame, time in frame_times(example).items() if time != before[frame]} == redone
    assert movie_lengths(example) == {"sh010": 8, "sh020": 4}

    example.edit("shots.csv", "1001,1008", "1002,1006")
    example.edit("shots.csv", "1003,1006", "1003,1007")
    assert example.submit() == {"render@sh020/1007", "movie@sh010", "movie@sh020"}
    assert blender_processes(example) == ["sh020/1007-1007"]
    assert movie_lengths(example) == {"sh010": 5, "sh020": 5}

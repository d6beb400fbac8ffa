import numpy as np
import pytest

from submitter.stage import InputError
from submitter_plugins.stages.storage import FolderReader, FolderWriter, load_archive, replacing, save_archive


def write_folder(folder):
    writer = FolderWriter(folder, "graph")
    writer.add("numbers", np.arange(1000))
    writer.finish()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_a_folder_being_rewritten_does_not_count(tmp_path):
    write_folder(tmp_path)
    FolderWriter(tmp_path, "graph")
    with pytest.raises(InputError, match="no stored graph"):
        FolderReader(tmp_path, "graph")


def test_another_kind_is_refused(tmp_path):
    write_folder(tmp_path)
    with pytest.raises(InputError, match="expected a stored table, found a stored graph"):
        FolderReader(tmp_path, "table")


def test_truncated_files_are_named(tmp_path):
    write_folder(tmp_path)
    save_archive(tmp_path / "state.npz", "checkpoint", {"numbers": np.arange(1000)})
    for path in tmp_path.glob("*.np?"):
        path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"numbers\.npy: missing or damaged"):
        FolderReader(tmp_path, "graph")["numbers"]
    with pytest.raises(InputError, match=r"state\.npz: missing or damaged"):
        load_archive(tmp_path / "state.npz", "checkpoint")

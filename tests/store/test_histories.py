import json

import pytest

from tests.store.histories import play

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_every_success_leaves_the_files_of_a_run_from_nothing(tmp_path, seed):
    assert "succeeded" in play(seed, tmp_path)[-1]


@pytest.mark.cluster
def test_so_does_a_history_on_slurm(slurm, tmp_path):
    (profile := tmp_path / "profile.json").write_text(json.dumps({"engine": "slurm", "options": slurm.site().options}))
    assert "succeeded" in play(3, tmp_path, profile)[-1]

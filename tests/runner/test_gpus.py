import pytest

from submitter.runner import gpus

CUDA, ROCR, HIP = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP"))
ORDINAL, INTEL = "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"
SLURM_DEFAULT = (CUDA, ROCR, ORDINAL, INTEL)


def divide(monkeypatch, env, wanted, *, granted=3, amd=False):
    """Each rank's count of GPUs, and its whole environment."""
    monkeypatch.setattr(gpus, "_has_only_amd_gpus", lambda: amd)
    host = gpus.HostGpus(env, granted)
    return [(count, env | variables) for count, variables in map(host.take, wanted)]


def seen_on_amd(env, inner):
    """ROCr filters the host's GPUs, and HIP or OpenCL then picks from what is left, up to the first bad number."""
    left = env[ROCR].split(",") if ROCR in env else list("01234567")
    seen = []
    for position in map(int, env[inner].split(",")) if env.get(inner) else range(len(left)):
        if position >= len(left):
            break
        seen.append(left[position])
    return ",".join(seen)


@pytest.mark.parametrize("name", gpus.DEVICE_VARIABLES)
@pytest.mark.parametrize("amd", [False, True])
def test_the_one_variable_that_is_set_is_divided(monkeypatch, name, amd):
    ranks = divide(monkeypatch, {name: "4,5,6"}, [2, 0, 1], amd=amd)
    assert ranks == [(2, {name: "4,5"}), (0, {name: ""}), (1, {name: "6"})]


@pytest.mark.parametrize("inner", [CUDA, ORDINAL])
@pytest.mark.parametrize(
    ("devices", "amd", "expected"),
    [("0,1,2", True, ["0,1", "", "2"]), ("4,5,6", True, ["4,5", "", "6"]), ("0,1,2", False, ["0,1", "", "2"])],
    ids=["confined to its devices", "not confined", "beside another maker's GPUs"],
)
def test_slurms_default_variables_leave_no_rank_without_its_amd_gpus(monkeypatch, inner, devices, amd, expected):
    ranks = divide(monkeypatch, dict.fromkeys(SLURM_DEFAULT, devices), [2, 0, 1], amd=amd)
    assert [seen_on_amd(env, inner) for _, env in ranks] == expected


@pytest.mark.parametrize("name", [CUDA, INTEL])
def test_slurms_default_variables_keep_their_numbers_on_other_gpus(monkeypatch, name):
    ranks = divide(monkeypatch, dict.fromkeys(SLURM_DEFAULT, "4,5,6"), [2, 0, 1])
    assert [env[name] for _, env in ranks] == ["4,5", "", "6"]


def test_a_choice_among_rocrs_devices_is_kept(monkeypatch):
    ranks = divide(monkeypatch, {ROCR: "4,5,6,7", HIP: "2,3"}, [1, 1], granted=2, amd=True)
    assert [seen_on_amd(env, HIP) for _, env in ranks] == ["6", "7"]


def test_too_few_gpus_are_shared(monkeypatch):
    assert divide(monkeypatch, {CUDA: "4,5"}, [1, 3], granted=2) == [(1, {CUDA: "4"}), (2, {CUDA: "5,4"})]


def test_gpus_that_nothing_names_are_counted(monkeypatch):
    assert divide(monkeypatch, {}, [2, 0, 1]) == [(2, {}), (0, {}), (1, {})]


def test_a_job_without_gpus_hands_out_none(monkeypatch):
    assert divide(monkeypatch, {CUDA: "4"}, [1], granted=0) == [(0, {CUDA: "4"})]

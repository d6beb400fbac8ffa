import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest
from torch.distributed import PrefixStore

from submitter.stage import Meeting
from submitter_plugins.stages.torch_store import MeetingStore

WORKER = """import sys, torch
from submitter.stage import Meeting, Task
from submitter_plugins.stages.torch_helpers import worker_group
rank = int(sys.argv[2])
with worker_group(Task(None, None, role="worker", rank=rank, ranks=2, meeting=Meeting(sys.argv[1]))):
    total = torch.tensor(rank + 1)
    torch.distributed.all_reduce(total)
    torch.distributed.all_reduce(total, group=torch.distributed.new_group([0, 1]))
print(total.item())
"""


@pytest.fixture
def store(tmp_path):
    """The store as PyTorch calls it, from C++."""
    ours = MeetingStore(Meeting(tmp_path), "worker")
    yield PrefixStore("group/0", ours)


def test_workers_meet_on_hosts_that_share_no_locks(two_hosts):
    Meeting.create(two_hosts.a / "meeting", {"worker": 2})
    with ExitStack() as stack:
        workers = []
        for rank, host in enumerate((two_hosts.a, two_hosts.b)):
            argv = [sys.executable, "-c", WORKER, host / "meeting", str(rank)]
            workers.append(stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)))
            stack.callback(workers[-1].kill)
        assert [worker.communicate(timeout=300)[0] for worker in workers] == ["6\n", "6\n"]


def test_a_key_holds_its_last_value(store):
    key = "../" + "long " * 100
    assert not store.check([key])
    for value in (b"\0\xff", b""):
        store.set(key, value)
        assert (store.check([key]), store.get(key)) == (True, value)


def test_no_addition_is_lost(store):
    with ThreadPoolExecutor(4) as pool:
        totals = sorted(pool.map(store.add, ["count"] * 40, [1] * 40))
    assert (totals, store.get("count")) == (list(range(1, 41)), b"40")


def test_waiting_for_a_key_that_nobody_sets_ends_with_its_name(store):
    with pytest.raises(TimeoutError, match="group/0/absent"):
        store.wait(["absent"], timedelta(milliseconds=1))

"""What is read from Slurm's commands, with no scheduler."""

import pytest

from submitter_plugins.engines.slurm import replies

RUN = "1-abcdef"


def line(index=0, state="PENDING", priority=9, why="None", name=f"x.a.{RUN}.2"):
    return f"dag|{index}|7|{state}|{priority}|1||1:00|{why}|{name}|\n"


@pytest.mark.parametrize(
    ("priority", "why", "phase"),
    [
        (0, "JobHeldUser", "held"),
        (0, "Dependency", "held"),
        (0, "launch failed requeued held", "parked"),
        (2, "JobHeldUser", "waiting"),
        (2, "Resources", "queued"),
        (2, "DependencyNeverSatisfied", "never"),
        ("N/A", "JobHeldAdmin", "held"),
    ],
)
def test_a_hold_is_detected_by_the_priority(priority, why, phase):
    assert replies.parse_queue(line(priority=priority, why=why), RUN)[0].phase == phase


def test_out_of_memory_with_exit_code_0():
    assert replies.parse_queue(line(state="OUT_OF_MEMORY"), RUN)[0].reason == "out_of_memory"


def test_equal_elements_share_a_row_and_other_jobs_do_no_harm():
    output = f"Welcome{line(2)}{line(1, 'RUNNING')}{line(name='my|dag')}{line(0)}quota: 17"
    assert [(row.elements, row.phase) for row in replies.parse_queue(output, RUN)] == [
        ([0, 2], "waiting"),
        ([1], "running"),
    ]


def test_an_ended_arrays_empty_remainder_is_skipped():
    assert [row.elements for row in replies.parse_queue(line("", "CANCELLED") + line(3, "CANCELLED"), RUN)] == [[3]]


@pytest.mark.parametrize("name", [f"x.A_in_run_{RUN}.2-ghjkmn.3", f"{RUN}.5.2-ghjkmn.3", f"x.a.1{RUN}.2"])
def test_a_job_that_only_mentions_the_run_is_not_its_own(name):
    assert replies.parse_queue(line(name=name), RUN) == []


def test_a_job_that_mentions_another_run_is_still_its_own():
    assert [row.job for row in replies.parse_queue(line(name=f"2-ghjkmn.7.{RUN}.3"), RUN)] == [3]


def test_another_jobs_name_may_hold_a_line_end():
    assert [row.job for row in replies.parse_queue(line(name="two\nlines") + line(), RUN)] == [2]


@pytest.mark.parametrize(("state", "free"), [("mixed", 5), ("mixed-", 5), ("planned", 5), ("idle*", 0), ("drained", 0)])
def test_free_slots(state, free):
    assert replies.parse_hosts(f"dag|n1|main*|8|900|3/5/0/8|{state}|infinite|(null)|(null)\n")[0].free_slots == free


@pytest.mark.parametrize(
    ("state", "priority", "why"),
    [
        ("SPECIAL_EXIT", 0, "JobHeldUser"),
        ("RESV_DEL_HOLD", 0, "ReservationDeleted"),
        ("REQUEUE_HOLD", 0, "JobHoldMaxRequeue"),
    ],
)
def test_a_job_that_is_set_aside_is_parked(state, priority, why):
    assert replies.parse_queue(line(state=state, priority=priority, why=why), RUN)[0][3:5] == ("parked", "parked")


@pytest.mark.parametrize(
    ("why", "remedy"),
    [
        ("AssocMaxWallDurationPerJobLimit", "lower its `time`"),
        ("PartitionTimeLimit", "lower its `time`"),
        ("QOSMaxCpuPerJobLimit", "lower its `slots`"),
        ("QOSMaxMemoryPerNode", "lower its `memory`"),
        ("QOSMinGRES", "raise its `gpus`"),
        ("BadConstraints", "change its resources"),
        *((why, None) for why in ("QOSMaxCpuPerUserLimit", "QOSMaxJobsPerUserLimit", "AssocGrpGRES", "PartitionDown")),
    ],
)
def test_a_limit_on_one_job_is_for_ever_and_one_on_all_of_a_users_is_not(why, remedy):
    seen = replies.parse_queue(line(why=why), RUN)[0]
    assert (seen.phase, seen.reason) == ("queued", remedy and "unfit")
    assert remedy is None or remedy in seen.detail


@pytest.mark.parametrize(
    ("states", "is_up", "is_exclusive"),
    [
        ("idle~ up NO", True, False),
        ("allocated up EXCLUSIVE", True, True),
        ("idle* up NO", False, False),
        ("draining up NO", False, False),
        ("idle down NO", False, False),
    ],
)
def test_which_hosts_can_take_a_job(states, is_up, is_exclusive):
    [host] = replies.parse_hosts(f"dag|n1|main*|8|900|3/5/0/8|{states}|infinite|(null)|(null)\n")
    assert (host.is_up, host.is_exclusive) == (is_up, is_exclusive)

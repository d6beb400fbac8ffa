from submitter import Pipeline
from submitter.testing import TRACE

BRIEF = "sleep 0.1; echo $CUDA_VISIBLE_DEVICES"


def run_on(project, machine, nodes):
    profile = project.write("site.json", {"engine": "local", "options": machine})
    run = Pipeline.load(project.pipeline(nodes)).submit(engine=profile)
    return run.wait().check(), run


def most_at_once(tasks, amount):
    return max(sum(amount(other) for other in tasks if other.started <= task.started < other.ended) for task in tasks)


def test_slots_memory_and_gpus_are_never_oversubscribed(project):
    nodes = {
        "wide": {"command": BRIEF, "cpu": "intensive", "ram": "none", "chunks": 3},
        "heavy": {"command": BRIEF, "resources": {"memory": "600M"}, "chunks": 3},
        "gpu": {"command": BRIEF, "gpu": "normal", "ram": "none", "chunks": 5},
    }
    status, run = run_on(project, {"slots": 5, "memory_mb": 1000, "gpus": [3, 4]}, nodes)
    assert most_at_once([task for node in status.nodes.values() for task in node.tasks], lambda task: task.slots) <= 5
    assert most_at_once(status.nodes["heavy"].tasks, lambda task: 1) == 1
    assert {run.log("gpu", chunk) for chunk in range(5)} <= {"3\n", "4\n"}
    for device in ("3\n", "4\n"):
        assert most_at_once(status.nodes["gpu"].tasks, lambda task, d=device: run.log("gpu", task.chunk) == d) <= 1
    assert run.log("wide") == "\n"


def test_ready_tasks_get_their_minimum_before_any_gets_more(project):
    together = "touch here$SUBMIT_CHUNK; until [ -e here0 -a -e here1 -a -e here2 ]; do sleep 0.02; done"
    status, _ = run_on(project, {"slots": 4}, {"a": {"command": together, "chunks": 3}})
    assert [task.slots for task in status.nodes["a"].tasks] == [2, 1, 1]


def test_priority_orders_ready_work(project):
    nodes = {name: {"command": TRACE, "priority": priority} for name, priority in (("low", -1), ("mid", 0), ("top", 5))}
    run_on(project, {"slots": 1}, nodes)
    assert project.lines() == ["top.0", "mid.0", "low.0"]


def test_a_level_larger_than_the_machine_gets_the_whole_machine(project):
    project.pipeline({"a": {"command": "true", "cpu": "intensive", "ram": "extreme"}})
    assert project.run("--slots", 1)["nodes"]["a"]["tasks"][0]["slots"] == 1


def test_a_gpu_level_falls_back_to_the_cpu_but_an_outright_request_does_not(project):
    project.pipeline({"a": {"command": "true", "gpu": "intensive"}})
    assert "a will run on the CPU" in project.cli("pipeline.json").stderr
    project.pipeline({"a": {"command": "true", "resources": {"gpus": 1}}})
    assert "nodes.a.resources.gpus" in project.cli("pipeline.json", code=2).stderr


def test_many_tasks_share_a_few_interpreters(project):
    run_on(project, {"slots": 2}, {"a": {"command": "echo $PPID >> trace", "chunks": 50}})
    assert len(set(project.lines())) <= 2


def test_a_raise_stops_at_the_profiles_ceiling_and_survives_a_resume(project):
    profile = project.write("site.json", {"engine": "local", "ceiling": {"time": "3s"}})
    project.pipeline({"a": {"command": "[ -e gate ] || sleep 600", "retries": 1, "resources": {"time": "1s"}}})
    project.run("--engine", profile, code=1)
    project.write("gate", "")
    project.cli("resume")
    assert [attempt.time_s for attempt in project.latest().status().nodes["a"].attempts(0)] == [1, 2, 3]

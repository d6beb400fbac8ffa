import ast
import csv
import subprocess
import sys


def best_point(example):
    best = ast.literal_eval(subprocess.check_output([sys.executable, "sweep.py"], cwd=example.folder, text=True))
    return best["lr"], best["momentum"]


def test_the_best_point_is_picked_although_one_fails(example):
    example.copy("sweep")
    assert best_point(example) == (0.1, 0.5)
    assert len(example.tasks_that_ran()) == 6 + 1
    assert "ArithmeticError: diverged" in example.cli("logs", "fit@1.2/0").stdout

    example.cli("results", "fit", "--sort", "loss", "--csv", "scores.csv")
    *good, failed = csv.DictReader(example.lines("scores.csv"))
    assert [row["item"] for row in good] == ["0.1/0.5", "1.2/0.5", "0.1/0", "0.01/0.5", "0.01/0"]
    assert (failed["lr"], failed["momentum"], failed["state"], failed["loss"]) == ("1.2", "0", "failed", "")

    example.edit("sweep.py", "[0.01, 0.1, 1.2]", "[0.01, 0.1, 0.4, 1.2]")
    assert best_point(example) == (0.4, 0)
    assert example.tasks_that_ran() == {"fit@0.4/0", "fit@0.4/0.5", "fit@1.2/0", "pick"}

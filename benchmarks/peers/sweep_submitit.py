# The work of examples/sweep/sweep.py, with submitit. It uses Slurm where there is one.
import submitit


def fit(lr, momentum):
    weight = velocity = 0
    for _ in range(30):
        velocity = momentum * velocity - lr * 2 * (weight - 3)
        weight += velocity
    if abs(weight) > 1000:
        raise ArithmeticError("diverged")
    return {"lr": lr, "momentum": momentum, "loss": (weight - 3) ** 2}


def pick(scores):
    return min(scores, key=lambda score: score["loss"])


executor = submitit.AutoExecutor("logs")
with executor.batch():
    jobs = [executor.submit(fit, lr, momentum) for lr in [0.01, 0.1, 1.2] for momentum in [0, 0.5]]
scores = [job.result() for job in jobs if not job.exception()]
print(executor.submit(pick, scores).result())

from submitter import Pipeline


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


pipeline = Pipeline("sweep")
scores = pipeline.map(fit, matrix={"lr": [0.01, 0.1, 1.2], "momentum": [0, 0.5]}, allow_failures=1)
best = pipeline.call(pick, args={"scores": scores})
print(pipeline.submit().result(best))

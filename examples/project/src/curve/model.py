"""The polynomial, its loss, and one step of stochastic gradient descent."""

from __future__ import annotations

import math
import random

POINTS = [(n / 50, math.sin(n / 20)) for n in range(-50, 51)]


def term(degree: int, x: float) -> float:
    """The Chebyshev polynomial of this degree. Gradient descent fits these far sooner than plain powers of x."""
    return math.cos(degree * math.acos(x))


def predict(weights: list[float], x: float) -> float:
    return sum(weight * term(degree, x) for degree, weight in enumerate(weights))


def loss(weights: list[float]) -> float:
    return sum((predict(weights, x) - y) ** 2 for x, y in POINTS) / len(POINTS)


def descend(weights: list[float], lr: float, step: int) -> list[float]:
    # The batch depends on the step alone, so a resumed run ends where an unbroken one would.
    batch = random.Random(step).sample(POINTS, 8)
    errors = [(x, predict(weights, x) - y) for x, y in batch]
    return [
        weight - lr * sum(error * term(degree, x) for x, error in errors) / len(batch)
        for degree, weight in enumerate(weights)
    ]

"""Random scans, whose steps mix maps, slices, joins, reductions and products of square states."""

import random

from dragonlite import grad, ops
from dragonlite.ops.scan import scan
from tests.support.graphs import leaf

WIDTH = 8


def random_loop(seed):
    """The inputs (a sequence, a start and a weight), and the states with their gradients."""
    choose, half = random.Random(seed), WIDTH // 2
    inputs = x, start, weight = leaf(None, WIDTH, WIDTH), leaf(WIDTH, WIDTH), leaf(WIDTH, WIDTH)
    moves = [
        lambda a, b: ops.tanh(a + b),
        lambda a, b: ops.tanh(a) * b,
        lambda a, b: a.T - b * 0.5,
        lambda a, b: a - b.mean(choose.randrange(2), keepdims=True),
        lambda a, b: a - b.mean(1, keepdims=True).T,
        lambda a, b: a * ops.tanh(b.mean()),
        lambda a, b: ops.softmax(a, choose.randrange(2)),
        lambda a, b: ops.concat([a[:, half:], ops.tanh(b[:, :half])], 1),
        lambda a, b: ops.concat([(a * b)[half:], b[:half]], 0),
        lambda a, b: a @ weight * 0.25,
        lambda a, b: ops.tanh(a @ b.T * 0.25),
    ]

    def step(*given):
        pool = list(given)
        for _ in range(choose.randint(2, 6)):
            pool.append(choose.choice(moves)(choose.choice(pool[-3:]), choose.choice(pool)))
        return pool[-1], choose.choice(pool)

    states = scan(step, [x], [start, start * 0.5], reverse=choose.random() < 0.3)
    first, second = states.after_each_step(0), states.after_each_step(1)
    cost = (first * second).sum() + (x * x).sum() + (weight * weight).sum()
    return inputs, [first, second, *grad(cost, list(inputs))]

"""Gives each test that takes an `arrangement` some of the ways to run, by a seeded choice."""

import itertools
import random

import pytest

ARRANGEMENTS = [
    dict(zip(("strategy", "microbatches", "remat", "precision"), values, strict=True))
    for values in itertools.product(
        ("jit", "pmap", "zero1", "fsdp"), (1, 2), (False, True), ("float32", "bfloat16")
    )
]


def pytest_generate_tests(metafunc):
    if "arrangement" not in metafunc.fixturenames:
        return
    module = metafunc.module
    options = [a for a in ARRANGEMENTS if module.suits(a)]
    exact = [a for a in options if a["precision"] == "float32"]
    rng, cases = random.Random(metafunc.function.__name__), []
    for number, group in enumerate(module.GROUPS):
        chosen = [rng.choice(exact)]
        if number % 3 == 0 and exact != options:
            chosen.append(rng.choice([a for a in options if a not in exact]))
        for each in options if metafunc.config.getoption("every_arrangement") else chosen:
            name = "-".join(map(str, [group[0], *each.values()]))
            cases.append(pytest.param(group, each, id=name))
    metafunc.parametrize("group, arrangement", cases)

import random

import pytest

from scripts.record_compiles import cases
from tests.support import make_task
from tunekit import registry
from tunekit.core.kernel import Task
from tunekit.model import catalog
from tunekit.model.assess import assess, picks
from tunekit.runtime import lookup

DEVICES = ["h100-sxm", "h200", "a100-80gb", "l4", "mi300x", "b200"]
EDGES = [("gemm", shape) for shape in [(1, 1, 1), (17, 33, 65), (100000, 8, 8), (16, 16, 100000)]]
EDGES += [
    (kernel, shape)
    for kernel in ("softmax", "layernorm_backward")
    for shape in [(1, 1), (3, 7), (100000, 3), (1, 2000000), (4096, 70001)]
]


def check(task):
    listed = list(task.kernel.shortlist(task.problem, task.device))
    assert len(listed) <= 40
    assert set(listed) <= set(task.space().configs)
    times_us = [assess(task, config).predicted_us for config in picks(task)]
    assert times_us
    assert times_us == sorted(times_us)


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_shortlist_is_short_and_inside_the_space(seed):
    device = catalog.find(random.Random(seed).choice(DEVICES))
    for case in cases(seed):
        kernel = registry.find(case.kernel)
        check(Task(kernel, kernel.parse(case.shape, case.dtype, case.options), device))


@pytest.mark.parametrize("device", ["h100-sxm", "t4"])
@pytest.mark.parametrize(("kernel", "shape"), EDGES)
def test_extreme_shapes_have_a_pick(kernel, shape, device):
    check(make_task(kernel, shape, device=device))


@pytest.mark.parametrize("kernel", registry.names())
def test_the_ops_pick_without_listing_the_space(kernel, monkeypatch):
    task = make_task(kernel, (1024,) * len(registry.find(kernel).axes))
    monkeypatch.setattr(Task, "space", lambda self: pytest.fail("it takes too long"))
    assert next(lookup.predicted(task)) == picks(task)[0]

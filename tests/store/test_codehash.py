import ast
import inspect
import linecache
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import environment, make_task
from tunekit import registry
from tunekit.kernels.rowwise import tiles
from tunekit.store import codehash


@pytest.mark.parametrize("name", registry.names())
def test_a_built_in_kernels_hash_covers_each_function_that_it_launches(name):
    task = make_task(name)
    text = "\n".join(codehash._Walker().words([task.kernel.launches]))
    configs = task.space().configs[::37]
    for function in {launch.function.fn for c in configs for launch in task.launches(c)}:
        last_statement = ast.parse(inspect.getsource(function)).body[0].body[-1]
        assert ast.unparse(last_statement).splitlines()[-1].strip() in text


def test_it_is_the_same_in_another_process_without_the_interpreter():
    script = (
        "from tunekit import registry; from tunekit.store.codehash import kernel_hash;"
        "print(*(kernel_hash(registry.find(name)) for name in registry.names()))"
    )
    env = environment(PYTHONHASHSEED="7")
    theirs = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert theirs == [codehash.kernel_hash(registry.find(name)) for name in registry.names()]
    assert len(set(theirs)) == len(theirs)


def test_a_function_with_no_source():
    def hashed(text):
        exec(text, scope := {})
        return codehash.code_hash(scope["f"])

    text = "K = 2\ndef g(x): return x in {'a', 'b'}\ndef f(x): return g(x) * K"
    assert hashed(text) == hashed("\n" + text)
    assert len({hashed(text.replace(*edit)) for edit in ("22", "23", "bc", "*+")}) == 4


def test_state_and_places_do_not_count():
    def hook(device):
        calls, count = [], 0

        def counting(named):
            nonlocal count
            count += 1
            calls.append(device)

        return counting

    used = hook("cuda:1")
    used({})
    assert codehash.code_hash(used) == codehash.code_hash(hook("cuda:0"))
    assert codehash.code_hash(hook("relu")) != codehash.code_hash(hook("gelu"))


def hashed(text):
    name = f"<{len(linecache.cache)}>"
    linecache.cache[name] = 0, None, text.splitlines(True), name
    exec(compile(text, name, "exec"), scope := {"__name__": "user", "torch": torch, "np": np})
    return codehash.code_hash(scope["f"])


@pytest.mark.parametrize(
    ("text", "old", "new", "counts"),
    [
        ("f = torch.sin", "sin", "cos", True),
        ("t = np.array([1, 2])\nf = lambda: t", "2", "3", True),
        ("import enum\nclass E(enum.Enum): A = 1\nf = lambda: E.A", "1", "2", True),
        ("layout = '2:4'\nf = lambda: layout", "4", "8", True),
        ("dtype = 1\nf = lambda x: x.dtype", "1", "2", False),
        ("seen = {'a': [1]}\ndef f(x): seen['a'].append(x)", "1", "2", False),
        ("places = {'a': '/one'}\nf = lambda: places", "one", "two", False),
        ("chain = 1\nfor _ in range(3000): chain = [chain]\nf = lambda: chain", "1", "2", False),
        (
            "import dataclasses as d\n"
            "C = d.make_dataclass('C', ['rank', 'eps', ('late', int, d.field(init=False))])\n"
            "C.__module__ = __name__\nc = C(1, 0.5)\nf = lambda: c.eps",
            *("C(1", "C(2", False),
        ),
    ],
)
def test_what_counts(text, old, new, counts):
    assert (hashed(text) != hashed(text.replace(old, new))) == counts


def test_a_sentinel_that_the_interpreter_adds_to_a_module_does_not_count(monkeypatch):
    launches = registry.find("softmax").launches
    before = codehash.code_hash(launches)
    monkeypatch.setattr(tiles, "_MISSING", object(), raising=False)
    assert codehash.code_hash(launches) == before

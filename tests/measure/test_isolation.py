import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.installed.library import until
from tests.support import children, environment, make_task, running
from tunekit.compile import pool as pool_module
from tunekit.compile.child import Child, ChildDied, ChildError, ChildHung
from tunekit.core.settings import Settings
from tunekit.core.space import Space
from tunekit.measure import target
from tunekit.measure.client import WorkerClient
from tunekit.measure.measured import Measured
from tunekit.search.loop import Search

FAKES = "tests.measure.fakes"


def test_a_child_answers_raises_dies_and_hangs():
    with closing(Child(f"{FAKES}:Pet")) as child:
        with pytest.raises(ChildError, match="ValueError: no such trick"):
            child.call("fail", limit_s=60)
        assert child.call("echo", {"a": 1}, limit_s=60) == {"a": 1}
        with pytest.raises(ChildHung):
            child.call("hang", limit_s=0.1)
        assert not child.alive
    with closing(Child(f"{FAKES}:Pet")) as child, pytest.raises(ChildDied, match="Segmentation"):
        child.call("die", limit_s=60)


def test_a_child_that_cannot_start_says_why():
    with closing(Child("no_such_module:Thing")) as child, pytest.raises(ChildDied, match="no_such"):
        child.call("anything", limit_s=60)


def test_a_busy_child_does_not_outlive_a_killed_parent():
    script = (
        "from tunekit.compile.child import Child\n"
        f"child = Child('{FAKES}:Pet')\n"
        "print(child.call('echo', 1, limit_s=60), flush=True)\n"
        "child.call('hang', limit_s=600)\n"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [pid] = children(parent.pid)
        parent.kill()
    deadline = time.monotonic() + 30
    while running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(pid)


def test_a_compiler_that_crashes_or_hangs_costs_one_config(monkeypatch):
    task = make_task("softmax", "8x64")
    with closing(pool_module.CompilePool(1, f"{FAKES}:FragileCompiler")) as pool:

        def build(**knobs):
            return pool.submit(task, task.default().replace(**knobs)).result()

        assert build(num_warps=2).status == "compile_error"
        with monkeypatch.context() as patch:
            patch.setattr(pool_module, "COMPILE_LIMIT_S", 0.5)
            assert build(num_warps=8).status == "timeout"
        assert "power of 2" in build(BLOCK_N=96).reason
        assert build().status == "ok"


def test_an_interrupted_compile_frees_its_process():
    task = make_task("softmax", "8x64")
    with closing(pool_module.CompilePool(1, f"{FAKES}:EndlessCompiler")) as pool:
        first, queued = (pool.resume(task.default(), k, str, task.device.arch) for k in "ab")
        assert not pool.interrupt("a", after_s=600)
        assert not pool.interrupt("b", after_s=0)
        for key, build in (("a", first), ("b", queued)):
            until(lambda key=key: pool.interrupt(key, after_s=0), lambda: None)
            assert build.result().status == "compile_error"
        assert pool.listing(task, task.default(), "ptx") == "alive"


def test_a_compiler_is_replaced_before_it_grows_large(monkeypatch):
    monkeypatch.setattr(pool_module, "_CALLS_PER_PROCESS", 2)
    task = make_task("softmax", "8x64")
    with closing(pool_module.CompilePool(1, f"{FAKES}:NamedCompiler")) as pool:
        a, b, c, d = (pool.listing(task, task.default(), "ptx") for _ in range(4))
    assert a == b != c == d


def test_each_failure_costs_one_trial(pool, monkeypatch):
    monkeypatch.setattr(target, "_HANG_FLOOR_S", 2.0)
    task = make_task("softmax", "1024x16")
    configs = [task.default().replace(BLOCK_M=2**power) for power in range(1, 9)]
    search = Search(Space.of(configs), {}, {}, Settings(sampler="grid"))
    with closing(WorkerClient(f"{FAKES}:Worker")) as gpu:
        search.run(Measured(target.TaskTarget(task, pool, gpu), task.default()))

    assert {trial.config["BLOCK_M"]: trial.status for trial in search.trials} == {
        2: "crashed",
        4: "timeout",
        8: "crashed",
        16: "launch_error",
        32: "wrong",
        64: "ok",
        128: "ok",
        256: "crashed",
    }
    assert all(trial.reason for trial in search.trials if trial.status != "ok")
    assert search.best.config["BLOCK_M"] == 128
    assert search.baselines.keys() == {"torch", "default"}

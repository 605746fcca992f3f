"""Stand-ins that run in real child processes, and fail in the ways that a GPU does."""

import os
import signal
import time

from tunekit.compile.compiler import Compiler
from tunekit.core.trial import Energy, Timing
from tunekit.measure.base import Outcome


class Pet:
    def echo(self, value):
        print("noise on stdout")
        return value

    def fail(self):
        raise ValueError("no such trick")

    def die(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def hang(self):
        time.sleep(600)


class EndlessCompiler:
    def resume(self, lowered, arch):
        time.sleep(600)

    def listing(self, *_):
        return "alive"


class NamedCompiler:
    def listing(self, source, arch, stage):
        return str(os.getpid())


class FragileCompiler(Compiler):
    def build(self, source, arch):
        if source.options["num_warps"] == 2:
            os.abort()
        if source.options["num_warps"] == 8:
            time.sleep(600)
        return super().build(source, arch)


class Worker:
    """A softmax config's BLOCK_M, seen in its grid, decides its fate."""

    staged = False
    faulted = False

    def stage(self, index, case):
        self.staged = True
        return 10.0

    def load(self, binaries):
        assert self.staged

    def evaluate(self, build, slow_us):
        self.synchronize()
        block_m = 1024 // build.calls[0].grid[0]
        if block_m == 2:
            self.faulted = True
            raise RuntimeError("an illegal memory access was encountered")
        if block_m == 4:
            time.sleep(600)
        if block_m == 8:
            os.abort()
        if block_m == 16:
            raise RuntimeError("invalid argument")
        if block_m == 32:
            return Outcome("wrong", "y: relative error 1")
        return Outcome("ok", timing=Timing(1000 / block_m))

    def confirm(self, finalists):
        # 256 is the fastest at first, and faults on a second look.
        if any(build.calls[0].grid[0] == 4 for build in finalists.values()):
            os.abort()
        outcomes = {name: self.evaluate(build, 0) for name, build in finalists.items()}
        return outcomes | {"torch": Outcome("ok", timing=Timing(10.0))}

    def synchronize(self):
        if self.faulted:
            raise RuntimeError("an illegal memory access was encountered")


class MeteredWorker(Worker):
    """Every config works. A larger BLOCK_M is faster, and above 4 it uses more energy."""

    def evaluate(self, build, slow_us):
        return Outcome("ok", timing=Timing(10 + build.calls[0].grid[0] / 16))

    def meter(self, build, window_s):
        block_m = 1024 // build.calls[0].grid[0] if build else 1
        joules = {1: 0.5, 2: 0.3, 4: 0.2, 8: 0.4, 16: 0.35}[block_m]
        return Energy(joules, 300.0, joules / 300e-6)


class BrokenMeter(MeteredWorker):
    def meter(self, build, window_s):
        raise RuntimeError("the counter is gone")


class Referee:
    """Does with a case what the worker does, on CPU tensors full of twos."""

    def answers(self, case):
        from tunekit.measure.inputs import allocate

        tensors = {operand.name: allocate(operand, "cpu").fill_(2) for operand in case.operands}
        case.prepare(tensors)
        own = case.baselines()["torch"](tensors)["y"]
        true = case.baselines()["torch"]({name: t.float() for name, t in tensors.items()})["y"]
        return str(own.dtype), float(own.mean()), float(true.mean())

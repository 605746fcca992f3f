"""Helpers that several test files use."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch

from tunekit import registry
from tunekit.core.kernel import Task
from tunekit.core.launch import scratch
from tunekit.measure.samples import SampleCase
from tunekit.model import catalog

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter gets bf16 wrong.
DTYPES = ["fp32", "fp16", "bf16"] if DEVICE == "cuda" else ["fp32", "fp16"]
# Arguments that start Ray, or import a user's kernel as `file.py:NAME` or `module:NAME`.
_CHANGES_ITS_PROCESS = re.compile(r"--ray(=.*)?|.*\.py(:.*)?|[\w.]+:[^\W\d]\w*")


def make_task(kernel, shape=None, dtype=None, device="h100-sxm", **options):
    found = registry.find(kernel)
    device = catalog.find(device) if isinstance(device, str) else device
    return Task(found, found.problem(device, shape, dtype, options), device)


@functools.cache
def local_device():
    """The GPU that kernels run on; the interpreter plays an H100."""
    from tunekit.measure.context import properties

    return catalog.describe(properties(0)) if DEVICE == "cuda" else catalog.interpreter()


def sample(task, seed=0):
    """Random inputs and poisoned outputs."""
    from tunekit.measure.buffers import poison
    from tunekit.measure.inputs import randomize

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for operand in task.kernel.operands(task.problem):
        flat = torch.empty(operand.span, dtype=getattr(torch, operand.dtype))
        flat = randomize(flat, generator, operand.init) if operand.is_read else poison(flat)
        tensors[operand.name] = flat.to(DEVICE).as_strided(operand.shape, operand.strides)
    SampleCase.of(task).prepare(tensors)
    return tensors


def launch(task, config, tensors):
    """Run a config as the tuner would on a GPU, or else through the interpreter."""
    from tunekit.compat import triton as compat
    from tunekit.core.binary import specialize
    from tunekit.measure.buffers import poison
    from tunekit.measure.inputs import allocate, bind

    for step in task.launches(config):
        function = step.function
        for operand in scratch(step.arguments.values()):
            tensors.setdefault(operand.name, poison(allocate(operand, DEVICE)))
        if DEVICE == "cuda":
            compiled = compat.compile_source(specialize(step), task.device.arch)
            function = compat.load_binary(compat.to_binary(compiled))
        function[step.grid](*bind(step.arguments.values(), tensors))
        if DEVICE == "cuda":
            torch.cuda.synchronize()


def environment(gpu=False, **extra):
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return env | ({} if gpu else {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}) | extra


def cli_process(*arguments, cwd, gpu=False, **extra):
    """Run a command in a new process, as a user does: without Triton's interpreter."""
    command = [sys.executable, "-m", "tunekit", *map(str, arguments)]
    env = environment(gpu, **extra)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def cli(*arguments, cwd, gpu=False, **extra):
    """Run a command in this process, which saves the imports. An uncaught exception is raised.

    It gets a new process if it needs environment variables of its own, which also show or hide a
    GPU, or if it would leave Ray or a user's code behind in this one.
    """
    from tunekit.cli import main

    words = [str(argument) for argument in arguments]
    if extra or gpu or DEVICE == "cuda" or any(map(_CHANGES_ITS_PROCESS.fullmatch, words)):
        return cli_process(*words, cwd=cwd, gpu=gpu, **extra)

    done = subprocess.CompletedProcess(["tunekit", *words], 0)
    with (
        contextlib.chdir(cwd),
        mock.patch.object(sys, "argv", done.args),
        _captured("stdout", 1, done),
        _captured("stderr", 2, done),
        _printed_warnings(),
        _restored_signals(),
    ):
        try:
            main()
        except SystemExit as stop:
            done.returncode = stop.code or 0
    return done


@contextlib.contextmanager
def _captured(name, descriptor, done):
    """Capture by descriptor, to get what libraries and child processes write too."""
    # Never closed, since a logging handler may keep it.
    stream = open(descriptor, "w", buffering=1, closefd=False)  # noqa: SIM115
    with tempfile.TemporaryFile("w+") as file, mock.patch.object(sys, name, stream):
        original = os.dup(descriptor)
        os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            stream.flush()
            os.dup2(original, descriptor)
            os.close(original)
        file.seek(0)
        setattr(done, name, file.read())


@contextlib.contextmanager
def _printed_warnings():
    """Python's default filters and printing, in place of pytest's."""

    def show(message, category, filename, lineno, file=None, line=None):
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))

    with warnings.catch_warnings(), mock.patch("warnings.formatwarning", warnings.formatwarning):
        warnings.resetwarnings()
        for quiet in (
            DeprecationWarning,
            PendingDeprecationWarning,
            ImportWarning,
            ResourceWarning,
        ):
            warnings.simplefilter("ignore", quiet)
        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _restored_signals():
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        yield


def cli_json(*arguments, cwd, **extra):
    done = cli(*arguments, "--json", cwd=cwd, **extra)
    assert done.returncode == 0, done.stderr

    def refuse(word):
        raise AssertionError(f"{word} is not standard JSON")

    return json.loads(done.stdout, parse_constant=refuse)


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False

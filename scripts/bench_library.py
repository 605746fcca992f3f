"""Unedited libraries under `tunekit run`, beside Triton's own autotuner, from empty caches.

    python scripts/bench_library.py --out results --ops delta_rule --contenders triton one install
    python scripts/bench_library.py --out results --ops delta_rule --contenders defer lock steady

Each contender is a new process, and leaves a JSON file in `--out`. After each, table.md is made
again of all the files there, so the work can be split, and a run that is cut short loses little.
With TRITON_INTERPRET=1, `--tiny` tries it without a GPU.

Triton's autotuner uses one core for minutes. So `--jobs` lets the contenders that use one core
share the machine. They take turns to time configs on the GPU, and that wait is not counted.
"""

import argparse
import ast
import contextlib
import functools
import gc
import hashlib
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import filelock

OPS = ("delta_rule", "gla", "retention", "gated_delta_rule", "liger_mlp")
CONTENDERS = {
    "triton": "Triton's autotuner",
    "one": "one config a kernel",
    "install": "tunekit run --lock",
    "defer": "tunekit run with TUNEKIT_ON_MISS=defer",
    "defer-all": "the same, and then steps until every search is over",
    "lock": "two frozen runs and one with one config a kernel, all with warm compile caches",
    "steady": "steps in turns: tunekit's with the lock's configs, and Triton's with its own",
}
ONE_CORE = ("triton", "one", "defer", "lock")
# The root mean square error that flash-linear-attention's tests allow, as a share of the result's.
TOLERANCES = {"out": 0.006, "g": 0.02, "beta": 0.02, "others": 0.008}
DEFERRED_LIMIT_S = 90
OF_TRITONS = "... of Triton's (at most 0.17 on average)"


def linear_attention(op, tiny, randn):
    """The op, its inputs by name, and a reference."""
    import fla.ops
    import torch
    from torch.nn.functional import logsigmoid, normalize

    batch, tokens, heads, size = (1, 20, 1, 16) if tiny else (4, 2048, 8, 128)
    inputs = {name: randn(batch, tokens, heads, size) for name in "qkv"}
    if op in ("gla", "gated_delta_rule"):
        inputs["g"] = logsigmoid(randn(batch, tokens, heads, *[size] * (op == "gla"))) / 4
    if "delta" in op:
        inputs["beta"] = randn(batch, tokens, heads).sigmoid()
        inputs |= {name: normalize(inputs[name], dim=-1) for name in "qk"}

    def recurrence(q, k, v, g=None, beta=None):
        state, outputs = q.new_zeros(batch, heads, size, size), []
        if op == "retention":
            # Each head has a fixed decay.
            g = (1 - 2 ** (-5 - torch.arange(heads).to(q))).log().expand(batch, tokens, heads)
        steps = [(x.unbind(1) if x is not None else [None] * tokens) for x in (q, k, v, g, beta)]
        for query, key, value, gate, rate in zip(*steps, strict=True):
            if gate is not None:
                state = state * gate.exp().reshape(batch, heads, -1, 1)
            if rate is not None:
                value = rate[..., None] * (value - (key[..., None] * state).sum(-2))
            state = state + key[..., None] * value[..., None, :]
            outputs.append((query[..., None] * state).sum(-2) * size**-0.5)
        return torch.stack(outputs, 1)

    function = getattr(fla.ops, f"chunk_{op}")
    return lambda **given: function(**given)[0], inputs, recurrence


def liger_mlp(op, tiny, randn):
    import torch
    from liger_kernel.ops.mlp import LigerMLPFunction
    from torch.nn.functional import silu

    batch, tokens, hidden, inner = (1, 16, 32, 32) if tiny else (4, 2048, 2048, 8192)
    inputs = {
        "x": randn(batch, tokens, hidden),
        "gate": randn(inner, hidden) * hidden**-0.5,
        "up": randn(inner, hidden) * hidden**-0.5,
        "down": randn(hidden, inner) * inner**-0.5,
    }

    def reference(x, gate, up, down):
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    def function(**given):
        # Liger asks for this, though the interpreter can run its kernels.
        with mock.patch.object(torch.Tensor, "is_cuda", True) if tiny else contextlib.nullcontext():
            return LigerMLPFunction.apply(*given.values())

    return function, inputs, reference


class Step:
    """An op's forward and backward pass."""

    def __init__(self, op, tiny):
        import torch

        gpu = torch.cuda.is_available()
        # The interpreter gets bf16 wrong.
        where = {"device": "cuda" if gpu else "cpu", "dtype": torch.bfloat16 if gpu else torch.half}
        torch.manual_seed(0)
        make = liger_mlp if op == "liger_mlp" else linear_attention
        self.function, inputs, self.reference = make(op, tiny, lambda *s: torch.randn(s, **where))
        self.inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
        self.dy = torch.randn_like(inputs.get("v", inputs.get("x")))
        self.synchronize = torch.cuda.synchronize if gpu else lambda: None
        self.device = torch.cuda.get_device_name() if gpu else "interpreter"

    def __call__(self, function=None, inputs=None):
        import torch

        inputs = inputs or self.inputs
        out = (function or self.function)(**inputs)
        gradients = torch.autograd.grad(out, list(inputs.values()), self.dy.to(out.dtype))
        return {"out": out.detach(), **dict(zip(inputs, gradients, strict=True))}

    def seconds(self, count=1):
        """For one step, host time included."""
        self.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            self.results = self()
        self.synchronize()
        return (time.perf_counter() - started) / count

    def error(self):
        """The last step's largest error, as a share of its tolerance."""
        wide = {name: x.detach().float().requires_grad_() for name, x in self.inputs.items()}
        shares = [
            float((self.results[name] - true).norm() / true.norm())
            / TOLERANCES.get(name, TOLERANCES["others"])
            for name, true in self(self.reference, wide).items()
        ]
        # A NaN must not lose to a number.
        return max(share if share == share else float("inf") for share in shares)

    def digest(self):
        import torch

        parts = (x.contiguous().view(torch.uint8).cpu().numpy() for x in self.results.values())
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def autotuners():
    import triton

    return [each for each in gc.get_objects() if issubclass(type(each), triton.runtime.Autotuner)]


def tuned_kernels():
    return {f"{k.base_fn.__module__}.{k.base_fn.__name__}": k for k in autotuners() if k.cache}


def use_one_config():
    """The first that each kernel's own pruner leaves, and that fits."""
    import triton

    run = triton.runtime.Autotuner.run

    def run_first(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        *earlier, last = self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs
        for config in earlier:
            self.configs = [config]
            with contextlib.suppress(triton.OutOfResources):
                return run(self, *args, **kwargs)
        self.configs = [last]
        return run(self, *args, **kwargs)

    triton.runtime.Autotuner.run = run_first


def time_on_the_host():
    """Triton has no timer for its interpreter."""
    import timeit

    import triton

    def do_bench(launch, quantiles):
        return [timeit.timeit(launch, number=1) * 1000] * len(quantiles)

    triton.runtime.Autotuner.do_bench = staticmethod(do_bench)


def time_in_turns(gpu):
    """The result is a list of the seconds that were spent waiting for the lock `gpu`."""
    import triton.testing

    do_bench, waits_s = triton.testing.do_bench, []

    @functools.wraps(do_bench)
    def in_turn(launch, *args, **kwargs):
        # It compiles, which needs no turn.
        launch()
        started = time.perf_counter()
        with gpu:
            waits_s.append(time.perf_counter() - started)
            return do_bench(launch, *args, **kwargs)

    triton.testing.do_bench = in_turn
    return waits_s


def typed_loop_indices():
    """The interpreter's loop index is a Python int, where the compiler's is a tensor with `.to`."""
    from triton.runtime.interpreter import ASTTransformer

    def visit_for(transformer, loop):
        if "static_range" not in ast.unparse(loop.iter):
            # The interpreter makes a tensor of whatever is assigned.
            [assignment] = ast.parse("{0} = {0}".format(ast.unparse(loop.target))).body
            loop.body.insert(0, assignment)
        return transformer.generic_visit(loop)

    return mock.patch.object(ASTTransformer, "visit_For", visit_for, create=True)


def finish_deferred(step):
    """How long the searches take beside a running program, and how long they hold up a step."""
    from tunekit.runtime import account

    def unfinished():
        events = account.read(Path(os.environ[account.VARIABLE]))
        deferred = {event.key for event in events if event.origin == "deferred"}
        return deferred - {event.key for event in events if event.origin != "deferred"}

    started, steps_s = time.perf_counter(), [0.0]
    while unfinished() and time.perf_counter() - started < DEFERRED_LIMIT_S:
        # Reading the account takes about as long as a step.
        steps_s += [step.seconds() for _ in range(1 if step.device == "interpreter" else 20)]
    return {
        "searches_s": time.perf_counter() - started,
        "unfinished": len(unfinished()),
        "longest_step_s": max(steps_s),
    }


def steady(step, picks, tiny):
    import tunekit

    tunekit.install()
    step()
    kernels = tuned_kernels()
    caches = {
        "tunekit": {name: kernel.cache for name, kernel in kernels.items()},
        "triton": {
            name: {key: kernel.configs[picks[name][repr(key)]] for key in kernel.cache}
            for name, kernel in kernels.items()
        },
    }
    samples_s = {"tunekit": [], "triton": []}
    for _ in range(1 if tiny else 25):
        for contender, switch in (("triton", tunekit.uninstall), ("tunekit", tunekit.install)):
            switch()
            for name, kernel in kernels.items():
                kernel.cache = caches[contender][name]
            step.seconds(1 if tiny else 3)
            samples_s[contender].append(step.seconds(1 if tiny else 20))
    return {f"{name}_ms": 1000 * statistics.median(s) for name, s in samples_s.items()}


def measure(op, role, out, tiny):
    """In a contender's own process. It yields each result as soon as it has it."""
    import triton

    gpu = filelock.FileLock(out / ".gpu")
    waits_s = time_in_turns(gpu) if role == "triton" else []
    step = Step(op, tiny)
    if role == "steady":
        yield steady(step, json.loads((out / f"{op}-triton.json").read_text())["picks"], tiny)
        return
    if role.startswith("one"):
        use_one_config()
    if role == "triton" and step.device == "interpreter":
        time_on_the_host()
    yield {
        "first_step_s": step.seconds() - sum(waits_s),
        "waited_s": sum(waits_s),
        # The launcher and the imports count too, where the question is what a lock adds.
        "from_start_s": time.time() - float(os.environ["BENCH_STARTED"]),
        "device": step.device,
        "triton": triton.__version__,
        "digest": step.digest(),
    }
    if role in ("triton", "install"):
        kernels = tuned_kernels()
        yield {
            "configs": sum(len(kernel.configs) for kernel in kernels.values()),
            "tuning_s": {name: getattr(k, "bench_time", None) for name, k in kernels.items()},
            "picks": {
                name: {repr(key): k.configs.index(config) for key, config in k.cache.items()}
                for name, k in kernels.items()
            },
        }
    if role == "defer-all":
        yield finish_deferred(step)
    if role in ("triton", "install", "defer-all"):
        with gpu:
            yield {"error": step.error()}


def save(path, found):
    """Add to what the file holds."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # Another run may be reading it for the table.
    (draft := path.with_suffix(".tmp")).write_text(json.dumps(earlier | found, indent=1))
    draft.replace(path)


def spawn(op, role, arguments, cache, *prefix, **variables):
    """Run one process with an empty store. `prefix` are the words between python and the script."""
    out = arguments.out
    result, log = (out / f"{op}-{role}.{kind}" for kind in ("json", "log"))
    result.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as home, log.open("w") as output:
        variables |= {"TUNEKIT_HOME": home, "TRITON_CACHE_DIR": str(cache)}
        command = [sys.executable, *prefix, __file__, "--out", str(out), "--ops", op]
        command += ["--role", role, *["--tiny"] * arguments.tiny]
        environment = os.environ | variables | {"BENCH_STARTED": str(time.time())}
        # Or every process would compile every module that it imports.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        status = subprocess.call(command, env=environment, stdout=output, stderr=output)
        studies = [json.loads(path.read_text()) for path in Path(home).glob("studies/*.json")]
    said = log.read_text()
    found = {
        "searches": len(studies),
        "rejected": [
            f"{study['kernel']} {trial['config']}: {trial['status']}: {trial['reason']}"
            for study in studies
            for trial in study["trials"]
            if trial["status"] in ("wrong", "crashed", "timeout")
        ],
        "unchecked": {study["kernel"]: study["unchecked"] for study in studies},
        "fallbacks": re.findall(r"tunekit leaves \w+ to .*", said),
    }
    if status:
        raise RuntimeError(f"{op}, {role}: {said[-1500:]}")
    save(result, found)


def contend(op, contender, arguments, scratch):
    lock, warm = arguments.out / f"{op}.lock", scratch / op / "install"
    cache, run = scratch / op / contender, ["-m", "tunekit", "run"]
    shutil.rmtree(cache, ignore_errors=True)
    if contender in ("triton", "one"):
        spawn(op, contender, arguments, cache)
    elif contender == "install":
        lock.unlink(missing_ok=True)
        spawn(op, contender, arguments, cache, *run, "--lock", str(lock))
    elif contender.startswith("defer"):
        spawn(op, contender, arguments, cache, *run, TUNEKIT_ON_MISS="defer")
    elif contender == "steady":
        spawn(op, contender, arguments, warm, TUNEKIT_LOCK=str(lock), TUNEKIT_FROZEN="1")
    else:
        frozen = [*run, "--lock", str(lock), "--frozen"]
        plain = scratch / op / "one"
        runs = [("frozen", warm, frozen), ("one-warm", plain, []), ("frozen-again", warm, frozen)]
        # A first run fills a compile cache that no earlier contender has. Its result is replaced.
        for role, cache, prefix in [each for each in runs[:2] if not each[1].exists()] + runs:
            spawn(op, role, arguments, cache, *prefix)


def rows(found):
    """The table's rows for one op. Each is a function, since its files may be missing."""

    def first_s(role):
        return found[role]["first_step_s"]

    def added_s(measure):
        frozen = [found[role][measure] for role in ("frozen", "frozen-again")]
        return statistics.mean(frozen) - found["one-warm"][measure]

    return {
        "Device, Triton": lambda: "{device}, {triton}".format(**found["install"]),
        "Kernels, configs": lambda: (
            f"{len(found['install']['picks'])}, {found['install']['configs']}"
        ),
        "First step, Triton (s)": lambda: first_s("triton"),
        "First step, one config a kernel (s)": lambda: first_s("one"),
        "First step, tunekit (s)": lambda: first_s("install"),
        OF_TRITONS: lambda: first_s("install") / first_s("triton"),
        "... of one config's (at most 2)": lambda: first_s("install") / first_s("one"),
        "First step, defer (s)": lambda: first_s("defer"),
        "... of one config's (at most 1.2)": lambda: first_s("defer") / first_s("one"),
        "Until the deferred searches end (s)": lambda: found["defer-all"]["searches_s"],
        "... left unfinished": lambda: found["defer-all"]["unfinished"],
        "... the longest step meanwhile (s)": lambda: found["defer-all"]["longest_step_s"],
        "Frozen: searches (none)": lambda: found["frozen"]["searches"],
        "... added to the first step (s)": lambda: added_s("first_step_s"),
        "... added from the command's start (s, at most 1)": lambda: added_s("from_start_s"),
        "... two runs bit-identical": lambda: (
            found["frozen"]["digest"] == found["frozen-again"]["digest"]
        ),
        "Steady step, Triton (ms)": lambda: found["steady"]["triton_ms"],
        "Steady step, tunekit (ms)": lambda: found["steady"]["tunekit_ms"],
        "Error over its tolerance, Triton": lambda: found["triton"]["error"],
        "Error over its tolerance, tunekit": lambda: found["install"]["error"],
        "Error over its tolerance, defer": lambda: found["defer-all"]["error"],
        "Configs rejected": lambda: len(found["install"]["rejected"]),
        "Kernels left to Triton": lambda: len(found["install"]["fallbacks"]),
    }


def report(out):
    def cell(row):
        try:
            value = row()
        except KeyError:
            return ""
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    results = {
        op: {
            path.stem.removeprefix(f"{op}-"): json.loads(path.read_text())
            for path in out.glob(f"{op}-*.json")
        }
        for op in OPS
    }
    columns = {op: rows(found) for op, found in results.items() if found}
    lines = [f"| | {' | '.join(columns)} |", f"|{'---|' * (len(columns) + 1)}"]
    for label in rows({}):
        lines.append(f"| {label} | {' | '.join(cell(each[label]) for each in columns.values())} |")
    with contextlib.suppress(KeyError, statistics.StatisticsError):
        mean = statistics.mean(column[OF_TRITONS]() for column in columns.values())
        lines.append(f"\nOn average tunekit's first step takes {mean:.3g} of Triton's.")
    for op, found in results.items():
        for role, result in found.items():
            faults = (*result.get("rejected", ()), *result.get("fallbacks", ()))
            lines += [f"{op}, {role}: {line}" for line in faults]
    (out / "table.md").write_text(text := "\n".join(lines) + "\n")
    return text


def main():
    described = "\n".join(f"{name}: {text}" for name, text in CONTENDERS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--ops", nargs="*", choices=OPS, default=OPS)
    parser.add_argument(
        "--contenders",
        nargs="*",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        help=f"{described}.\nlock needs install's files in --out, and steady needs triton's too.",
    )
    parser.add_argument("--jobs", type=int, default=1, help=f"ops at a time, in {ONE_CORE}")
    parser.add_argument("--caches", type=Path, help="keep the compile caches here, for a later run")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role:
        [op], role = arguments.ops, arguments.role
        with typed_loop_indices() if arguments.tiny else contextlib.nullcontext():
            for found in measure(op, role, arguments.out, arguments.tiny):
                save(arguments.out / f"{op}-{role}.json", found)
        return
    arguments.out.mkdir(parents=True, exist_ok=True)
    failures = []

    def run(contenders, op):
        for contender in contenders:
            started = time.monotonic()
            try:
                contend(op, contender, arguments, arguments.caches or Path(scratch))
            except RuntimeError as error:
                failures.append(error)
                print(error, file=sys.stderr)
            print(f"{op}, {contender}: {time.monotonic() - started:.0f} s", flush=True)
            report(arguments.out)

    with tempfile.TemporaryDirectory() as scratch:
        for shares, group in itertools.groupby(arguments.contenders, ONE_CORE.__contains__):
            with ThreadPoolExecutor(arguments.jobs if shares else 1) as pool:
                list(pool.map(functools.partial(run, list(group)), arguments.ops))
    print(report(arguments.out))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

"""The path that compiles. test_compiled.py runs these without the interpreter."""

import collections
import gc
import time
import weakref
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

import tunekit
from tests.decorator import pretend
from tests.decorator.kernels import add, blocks, flawed, run_add, vectors
from tests.installed.library import until
from tests.support import children
from tunekit.compat import jit
from tunekit.compat import triton as compat
from tunekit.compile.pool import Build
from tunekit.frontends.decorator import background, stragglers, tuning
from tunekit.frontends.decorator.runner import ArgumentRunner
from tunekit.measure import client, processes
from tunekit.measure.measured import Target
from tunekit.measure.shared_memory import SharedBlock

pretend.install()
pytestmark = pytest.mark.filterwarnings("error:tunekit")


def decorated(configs=None, kernel=add, **terms):
    return tunekit.autotune(configs or flawed(), ["n"], **terms)(kernel)


def test_a_faulting_an_endless_and_a_wrong_config():
    fates = {pretend.HANGS: "timeout", pretend.FAULTS: "crashed", pretend.IS_WRONG: "wrong"}
    bad = [triton.Config({"BLOCK": 512, "FLAW": "none"}, num_stages=stages) for stages in fates]
    kernel = decorated([*bad, *flawed("broken"), triton.Config(flawed()[0].kwargs, num_warps=64)])
    pretend.launches.clear()
    with pytest.warns(UserWarning, match="tunekit") as caught:
        assert run_add(kernel)["BLOCK"] == 128
    told = "\n".join(str(each.message) for each in caught)
    for stages, status in fates.items():
        assert f"num_stages={stages}: {status}" in told
    assert "no_such_method" in told
    [pruned] = [trial for trial in kernel.study.trials if trial.status == "pruned"]
    assert pruned.reason.startswith("threads")
    assert kernel.study.best.resources.compiled
    assert pretend.launches == [(3, 1, 1)]


def test_the_winners_own_launch_compiles_nothing(tmp_path, monkeypatch):
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    run_add(decorated(), dtype=torch.half)
    assert hits == [True]


@triton.jit
def product(a, b, c, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(c + at, tl.math.erf(tl.dot(tl.load(a + at), tl.load(b + at))))


def test_compiling_in_two_halves_gives_the_same_machine_code(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    tensors = vectors(16, torch.half)
    lowered = jit.Stack(product).specialize(0, tensors, {"BLOCK": 64}).lower()
    resumed, whole = jit.compile_lowered(lowered), product.warmup(*tensors, BLOCK=64, grid=(1,))
    assert resumed.hash == whole.hash
    assert resumed.asm["sass"] == whole.asm["sass"]


@pytest.mark.parametrize("heuristic", [False, True])
def test_a_warm_call_skips_tritons_launch_path_until_something_changes(heuristic, monkeypatch):
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)] if heuristic else None
    inner = triton.heuristics({"FLAW": lambda _: "none"})(add) if heuristic else add
    kernel, slow, run = decorated(configs, inner), [], add.run
    monkeypatch.setattr(add, "run", lambda *a, **k: slow.append(1) or run(*a, **k), raising=False)

    def through_triton(offset=0, n=288):
        x, y, out = (tensor[offset : offset + n] for tensor in vectors())
        slow.clear()
        assert kernel[blocks(n)](x, y, out, n=n).name == "add"
        assert torch.equal(out, x + y)
        assert pretend.launches[-1] == (triton.cdiv(n, kernel.best_config.kwargs["BLOCK"]), 1, 1)
        return bool(slow)

    assert [through_triton(), through_triton()] == [True, False]
    assert [through_triton(offset=1), through_triton(offset=1)] == [True, False]
    kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[0]))
    assert [through_triton(), through_triton()] == [True, False]
    assert kernel.best_config is kernel.configs[0]
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None])
    assert through_triton()


def test_the_copies_are_freed_at_once(monkeypatch):
    arenas, share = [], pretend.Gpu.share

    def watched(self, size_bytes):
        arena, block = share(self, size_bytes)
        arenas.append(weakref.ref(arena.untyped_storage()))
        return arena, block

    monkeypatch.setattr(pretend.Gpu, "share", watched)
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="tunekit"):
            run_add(decorated(flawed("broken"), reference=lambda x, y: x + y))
        assert [arena() for arena in arenas] == [None]
    finally:
        gc.enable()


def test_a_search_with_no_failure_needs_no_garbage_collection(monkeypatch):
    """A full one takes a third of a second once torch and a library are loaded."""
    collections_made = []
    monkeypatch.setattr(gc, "collect", lambda: collections_made.append(1))
    run_add(decorated())
    assert collections_made == []


@triton.jit
def add_pair(x, y, out, n, pair, BLOCK: tl.constexpr):
    tl.store(out, tl.load(x) + pair.first + pair.second)


def test_a_named_tuple_that_no_other_process_can_import():
    local = collections.namedtuple("Local", "first second")
    kernel = decorated([triton.Config({"BLOCK": block}) for block in (64, 128)], add_pair)
    kernel[blocks(300)](*vectors(), 300, local(5, 7))
    assert [trial.status for trial in kernel.study.trials] == ["ok", "ok"]


def test_the_slowest_to_compile_start_first(monkeypatch):
    processes.PROCESSES.stop()
    monkeypatch.setattr(processes, "cores", lambda: 3)
    pool, started = processes.PROCESSES.pool(), []
    resume = pool.resume
    monkeypatch.setattr(pool, "resume", lambda c, *a: started.append(c["BLOCK"]) or resume(c, *a))
    run_add(kernel := decorated())
    assert (started, len(kernel.study.trials)) == ([128, 64, 32], 3)


def test_another_gpu_gets_another_worker(monkeypatch):
    monkeypatch.setattr(processes, "WorkerClient", mock.Mock)
    shared = processes.SharedProcesses()
    first = shared.worker()
    for _ in range(2):
        shared.move_worker(3)
    assert (shared.worker(), first.index, first.close.called) == (first, 3, False)
    shared.move_worker(0)
    assert (shared.worker().index, first.index, first.close.called) == (0, 3, True)


def test_isolate_false_launches_here():
    pretend.launches.clear()
    run_add(decorated(isolate=False))
    assert len(pretend.launches) > 10


def test_without_a_worker_it_tunes_here(monkeypatch):
    monkeypatch.setattr(
        pretend.Gpu,
        "share",
        lambda _, n: (torch.empty(n).view(torch.uint8), SharedBlock("no/file", n)),
    )
    with pytest.warns(UserWarning, match="worker could not be set up"):
        run_add(decorated())


def test_capture_never_searches(monkeypatch):
    kernel = decorated([triton.Config(flawed()[2].kwargs, num_warps=64), *flawed()])
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="being captured"):
        patch.setattr(pretend.Gpu, "capturing", lambda _: True)
        assert run_add(kernel)["BLOCK"] == 32
    assert kernel.study is None
    assert run_add(kernel)["BLOCK"] == 128


def configs_in(graph):
    """The blocks of the configs that torch was handed, for each launch in a graph."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    nodes = (node for module in graph.modules() for node in module.graph.nodes)
    kernels = (node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs)
    return [[c.kwargs["BLOCK"] for c in kernel_side_table.get_kernel(k).configs] for k in kernels]


@pytest.fixture
def traced(monkeypatch):
    """Compiles a function, and gives the configs that torch was handed in each launch."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr("torch.utils._triton.has_triton_package", lambda: True)
    torch.compiler.reset()

    def trace(function, *arguments, **options):
        handed = []

        def backend(graph, inputs):
            handed.extend(configs_in(graph))
            return graph

        torch.compile(function, backend=backend, **options)(*arguments)
        return handed

    return trace


def summing(kernel):
    def function(x, y):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n)
        return out

    return function


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_torch_compile_gets_the_winner_alone(warm, dynamic, traced):
    wrong = triton.Config({"BLOCK": 512, "FLAW": "none"}, num_stages=pretend.IS_WRONG)
    kernel = decorated([wrong, *flawed()])
    with pytest.warns(UserWarning, match="rejects BLOCK=512"):
        study = warm and run_add(kernel) and kernel.study
        handed = traced(summing(kernel), *vectors()[:2], fullgraph=True, dynamic=dynamic)
    assert handed == [[128]]
    study = study or kernel.study
    run_add(kernel)
    assert kernel.study is study


def test_torch_compile_of_an_autograd_function_under_heuristics(traced):
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    function = summing(triton.heuristics({"FLAW": lambda _: "none"})(decorated(configs)))

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return function(x, y)

        @staticmethod
        def backward(ctx, grad):
            return function(grad, grad), None

    x, y, _ = vectors()
    assert traced(lambda *a: Sum.apply(*a), x.requires_grad_(), y, fullgraph=True) == [[128]] * 2


def test_integer_tensors_are_tuned_outside_the_graph(traced):
    kernel, x = decorated(), torch.arange(300, dtype=torch.int32)
    with pytest.warns(UserWarning, match="call it eagerly first"):
        assert traced(summing(kernel), x, x + 1, fullgraph=True) == [[32]]
    torch.compiler.reset()
    assert traced(summing(kernel), x, x + 1) == []
    assert kernel.best_config.kwargs["BLOCK"] == 128
    torch.compiler.reset()
    assert traced(summing(kernel), x, x + 1, fullgraph=True) == [[128]]


def test_the_children_leave_when_idle(monkeypatch):
    monkeypatch.setattr(processes, "IDLE_S", 0.5)
    run_add(decorated())
    assert children("self")
    deadline = time.monotonic() + 30
    while children("self") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert children("self") == []


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("heuristic", [False, True])
def test_wrap_triton_hands_torch_the_winner_alone(heuristic, dynamic, traced):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)] if heuristic else None
    inner = triton.heuristics({"FLAW": lambda _: "none"})(add) if heuristic else add
    rules = {"perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 0.7}
    kernel = decorated(configs, inner, prune_configs_by=rules)

    @torch.library.triton_op(f"tunekit_tests::add_{heuristic}_{dynamic}", mutates_args=())
    def summed(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return summing(torch.library.wrap_triton(kernel))(x, y)

    def handed():
        graphs = []
        # The graph is only looked at.
        compiler = lambda graph, _: graphs.append(graph) or make_boxed_func(lambda *a: a[-1:])  # noqa: E731
        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=compiler)
        torch.compile(lambda x, y: summed(x, y), backend=backend, dynamic=dynamic)(*vectors()[:2])
        return configs_in(graphs[0])

    with pytest.warns(UserWarning, match="Call the op once before compiling it"):
        assert sorted(*handed()) == [64, 128]
    summed(*vectors()[:2])
    assert handed() == [[128]]


def test_make_fx_records_a_launch_on_fake_tensors():
    from torch.fx.experimental.proxy_tensor import make_fx

    kernel = decorated()
    run_add(kernel)
    assert configs_in(make_fx(summing(kernel), tracing_mode="fake")(*vectors()[:2])) == [[128]]


def test_a_pinned_config_ends_the_warm_path():
    kernel = decorated()
    assert [run_add(kernel)["BLOCK"] for _ in range(3)] == [128] * 3
    kernel.configs = kernel.configs[:1]
    assert [run_add(kernel)["BLOCK"] for _ in range(3)] == [32] * 3
    assert pretend.launches[-1] == (10, 1, 1)
    pretend.launches.clear()
    kernel[blocks(300)](*(torch.empty(300, device="meta") for _ in range(3)), 300)
    assert pretend.launches == []


def test_the_post_hook_hears_of_a_config_that_is_out_of_resources():
    heard = []
    configs = [triton.Config(flawed()[0].kwargs, num_warps=64), *flawed()]
    run_add(decorated(configs, post_hook=lambda named, exception: heard.append(exception)))
    [error] = filter(None, heard)
    assert str(error) == str(triton.OutOfResources(2048, 1024, "threads"))


@triton.jit
def pipelined(x, y, out, n, BLOCK: tl.constexpr):
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, n, BLOCK, num_stages=64):
        acc += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), acc)


def test_no_config_fits_shared_memory():
    kernel = decorated([triton.Config({"BLOCK": block}) for block in (1024, 2048)], pipelined)
    words = r"2 pruned, such as BLOCK=\d+,num_warps=4.*: shared: needs \d+ B, the limit is 232448 B"
    with pytest.raises(tunekit.NoWinnerError, match=words) as caught:
        kernel[(1,)](*vectors(4096), 4096)
    assert isinstance(caught.value, triton.OutOfResources)
    assert (caught.value.name, caught.value.limit) == ("shared memory", 232448)


@pytest.mark.parametrize("stage", ["ttir", "ttgir", "ptx"])
def test_a_config_may_override_the_kernels_ir(stage, tmp_path, monkeypatch):
    x, y, out = vectors()
    other = add.warmup(x, y, out, 300, BLOCK=64, FLAW="off", grid=(1,))
    (path := tmp_path / f"add.{stage}").write_text(other.asm[stage])
    overridden = triton.Config({"BLOCK": 64, "FLAW": "none"}, ir_override=str(path))
    kernel, sent, run = decorated([overridden, flawed()[0]]), [], client.WorkerClient.run

    def watched(self, *job, binaries, **limit):
        sent.extend(binary.files["kernel.cubin"] for binary in binaries)
        return run(self, *job, binaries=binaries, **limit)

    monkeypatch.setattr(client.WorkerClient, "run", watched)
    compiled = kernel[blocks(300)](x, y, out, 300)
    # 1.01 in fp32, which only the other kernel multiplies by.
    assert (kernel.best_config is overridden, "3F8147AE" in compiled.asm["ptx"]) == (True, True)
    assert compiled.asm["cubin"] in sent


@pytest.fixture
def installed(monkeypatch):
    """Gives a library's kernel, with a wrapper of Triton's timer as flash-linear-attention has."""

    def wrapper(launch, quantiles):
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

    tunekit.install()
    pretend.launches.clear()
    yield lambda configs: triton.autotune(configs, ["n"], do_bench=wrapper)(add)
    tunekit.uninstall()


def test_an_installed_kernel_is_tuned_in_the_worker_and_then_launched_directly(
    installed, monkeypatch
):
    faulty = triton.Config({"BLOCK": 512, "FLAW": "none"}, num_stages=pretend.FAULTS)
    kernel = installed([faulty, *flawed()])
    with pytest.warns(UserWarning, match="BLOCK=512.*crashed"):
        assert run_add(kernel)["BLOCK"] == 128
    monkeypatch.setattr(add, "run", None, raising=False)
    run_add(kernel)
    assert pretend.launches == [(3, 1, 1)] * 2


def test_a_deferred_call_compiles_one_config_and_the_rest_compile_elsewhere(installed, monkeypatch):
    compiled_here = []
    monkeypatch.setattr(
        triton.knobs.compilation,
        "listener",
        lambda cache_hit, **_: compiled_here.append(not cache_hit),
    )
    monkeypatch.setenv("TUNEKIT_ON_MISS", "defer")
    monkeypatch.setattr(background, "QUIET_S", 0.01)
    wrong = triton.Config({"BLOCK": 512, "FLAW": "none"}, num_stages=pretend.IS_WRONG)
    kernel, calls = installed([*flawed(), wrong]), []
    monkeypatch.setattr(tuning, "guess_order", lambda configs, *_: {kernel.configs[0]: "first"})

    def step():
        calls.append(run_add(kernel, dtype=torch.double)["BLOCK"])

    with pytest.warns(UserWarning, match="rejects BLOCK=512"):
        until(lambda: kernel.cache, step)
    assert calls == [32] * (len(calls) - 1) + [128]
    assert (sum(compiled_here), len(pretend.launches)) == (1, len(calls))


def test_a_frozen_run_starts_no_process(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEKIT_LOCK", str(tmp_path / "tunekit.lock"))
    run_add(installed(flawed()))
    processes.PROCESSES.stop()
    monkeypatch.setenv("TUNEKIT_FROZEN", "1")
    assert (run_add(installed(flawed()))["BLOCK"], children("self")) == (128, [])


def test_torch_compile_takes_an_installed_kernel_as_it_takes_tritons(installed, traced):
    # torch cannot write a string into the grid's function.
    configs = [triton.Config({"BLOCK": block, "FLAW": 0}) for block in (32, 64, 128)]
    kernel = triton.autotune(configs, ["n"])(add)
    run_add(kernel)
    assert traced(summing(kernel), *vectors()[:2], fullgraph=True) == [[32, 64, 128]]


def test_an_installed_kernel_is_tuned_after_a_graph_break(installed, traced):
    from torch._dynamo.convert_frame import input_codes

    # torch refuses a config that has a hook, and then meets tunekit's frames in the call.
    kernel = installed([triton.Config(c.kwargs, pre_hook=lambda _: None) for c in flawed()])
    assert traced(summing(kernel), *vectors()[:2]) == []
    assert kernel.best_config.kwargs["BLOCK"] == 128
    # Dynamo has tried to compile no part of the search.
    codes = filter(None, (code() for code in input_codes.seen))
    assert [code for code in codes if "tunekit/frontends/decorator" in code.co_filename] == []


def test_the_worker_starts_once_a_program_has_a_kernel_and_uses_the_gpu(installed, monkeypatch):
    queued, started = [], mock.Mock()
    monkeypatch.setattr(torch.cuda, "_lazy_call", queued.append)
    monkeypatch.setattr(processes.PROCESSES, "start_worker", started)
    installed(flawed()[:1])
    assert queued == []
    installed(flawed())
    installed(flawed())
    [start] = queued
    for name, value in (("TUNEKIT_FROZEN", "1"), ("TUNEKIT_ON_MISS", "predict")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            start()
    assert not started.called
    start()
    assert started.call_count == 1


def test_compilers_that_are_given_tritons_hash_fill_the_callers_cache(monkeypatch):
    processes.PROCESSES.stop()
    assert triton.runtime.cache.triton_key() in compat.compiler_variables().values()
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    run_add(decorated([triton.Config({"BLOCK": n, "FLAW": "none"}) for n in (2048, 4096)]))
    assert hits == [True]


class SlowCompiles:
    """Every config spills, and those with two warps end only if waited for with no limit."""

    def __init__(self, monkeypatch, registers=255):
        pool = processes.PROCESSES.pool()
        self._resume, self._registers, self._slow = pool.resume, registers, {}
        monkeypatch.setattr(pool, "size", 8)
        monkeypatch.setattr(pool, "resume", self.resume)
        monkeypatch.setattr(pool, "interrupt", self.interrupt)
        monkeypatch.setattr(stragglers, "_PATIENCE", 1.0)
        wait = Target.wait

        def finish_if_waited_for(target, builds, wait_s):
            slow = {future: build for future, build in self._slow.values() if not future.done()}
            if all(build in slow for build in builds) and (wait_s is None or wait_s > 60):
                builds[0].set_result(slow[builds[0]])
            return wait(target, builds, wait_s)

        monkeypatch.setattr(Target, "wait", finish_if_waited_for)

    def resume(self, config, key, *rest):
        build, result = self._resume(config, key, *rest).result(), Future()
        usage = replace(build.usage, registers=self._registers, spill_bytes=64)
        if config["num_warps"] == 4:
            result.set_result(replace(build, usage=usage))
        else:
            self._slow[key] = result, replace(build, usage=usage)
        return result

    def interrupt(self, key, after_s):
        result, build = self._slow[key]
        result.set_result(Build(build.config, status="compile_error", reason="killed"))
        return True


def with_warps(warps, stages):
    return [triton.Config(flawed()[2].kwargs, num_warps=warps, num_stages=n) for n in stages]


@pytest.mark.parametrize(
    ("registers", "others", "late", "statuses"),
    [
        (255, (2, 3), (2,), "pruned"),
        (255, (1, 2, 3), (2, 3), "pruned pruned"),
        # It may be a cap that makes the twin spill.
        (128, (2, 3), (2,), "ok"),
        # Its result is needed to tell who is right, or to check the winner at all.
        (255, (2, pretend.IS_WRONG), (2,), "ok"),
        (255, (2, 3), (2, 3), "ok pruned"),
        (255, (2,), (2,), "ok"),
        # It has no twin.
        (255, (2, 3), (4,), "ok"),
    ],
)
def test_a_slow_compile_is_given_up_only_if_its_twin_spills(
    registers, others, late, statuses, monkeypatch, recwarn
):
    SlowCompiles(monkeypatch, registers)
    run_add(kernel := decorated([*with_warps(4, others), *with_warps(2, late)]))
    found = [trial for trial in kernel.study.trials if trial.config["num_warps"] == 2]
    assert [trial.status for trial in found] == statuses.split()


def test_a_compile_that_was_given_up_is_finished_if_the_rest_prove_wrong(monkeypatch):
    SlowCompiles(monkeypatch)
    validate, seen = ArgumentRunner.validate, set()

    def races(runner, build):
        again = build.config in seen and build.config["num_warps"] == 4
        seen.add(build.config)
        return "out: a race" if again else validate(runner, build)

    monkeypatch.setattr(ArgumentRunner, "validate", races)
    with pytest.warns(UserWarning, match="a race"):
        run_add(kernel := decorated([*with_warps(4, (2, 3)), *with_warps(2, (2,))]))
    assert kernel.best_config.num_warps == 2


def test_an_excluded_kernel_or_one_with_lazy_configs_starts_no_worker(installed, monkeypatch):
    queued = []
    monkeypatch.setattr(torch.cuda, "_lazy_call", queued.append)
    triton.autotune(iter(flawed()), ["n"])(add)
    monkeypatch.setenv("TUNEKIT_EXCLUDE", "add")
    installed(flawed())
    assert queued == []

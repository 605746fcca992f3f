import pytest
from msgspec.structs import replace

from tests.support import ROOT, make_task
from tunekit.model.assess import assess
from tunekit.store.study import load


@pytest.mark.parametrize(
    ("kernel", "shape", "device"),
    [
        ("gemm", None, "h100-sxm"),
        ("gemm", None, "mi300x"),
        ("layernorm", "4096x16384", "h100-sxm"),
        ("layernorm", "4096x4096", "a10"),
    ],
)
def test_every_knob_moves_the_prediction(kernel, shape, device):
    task = make_task(kernel, shape, device=device)
    space = task.space()
    times = {config: assess(task, config).predicted_us for config in space.configs}
    for knob, values in space.knobs.items():
        # The variant brings its own knob along.
        along = {"programs_per_sm": 1} if knob == "variant" else {}
        moved = any(
            times.get(config.replace(**{knob: value}, **along)) not in (None, time)
            for config, time in times.items()
            for value in values
            if time and value != config[knob]
        )
        assert moved or len(values) == 1, knob


@pytest.mark.parametrize(
    ("kernel", "shape", "knobs", "bound"),
    [
        ("softmax", "16384x4096", {}, "memory"),
        ("softmax", "131072x8", {}, "launch"),
        ("softmax", "2x131072", {"BLOCK_N": 1024}, "latency"),
        ("gemm", "8192x8192x8192", {"BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8}, "compute"),
    ],
)
def test_bounds(kernel, shape, knobs, bound):
    task = make_task(kernel, shape)
    assert assess(task, task.default().replace(**knobs)).prediction.bound == bound


def test_one_tile_past_a_wave_costs_a_wave():
    def time_us(tile_rows):
        task = make_task("gemm", (128 * tile_rows, 12 * 256, 4096))
        config = task.default().replace(BLOCK_N=256, BLOCK_K=64, num_warps=8, num_stages=4)
        return assess(task, config).predicted_us

    assert time_us(12) > 1.7 * time_us(11)


def test_spills_cost_time():
    task = make_task("gemm")
    clean = assess(task, task.default())
    spilling = assess(task, task.default(), replace(clean.usage, spill_bytes=256, compiled=True))
    assert spilling.predicted_us > 1.5 * clean.predicted_us


def test_faster_memory_helps_only_what_it_bounds():
    def gain(kernel, shape):
        h100, h200 = (make_task(kernel, shape, device=name) for name in ("h100-sxm", "h200"))
        return assess(h100, h100.default()).predicted_us / assess(h200, h200.default()).predicted_us

    assert gain("softmax", "16384x4096") > 1.25
    assert gain("gemm", "4096x4096x4096") < 1.05


@pytest.mark.parametrize("kernel", ["softmax", "layernorm"])
def test_spills_do_not_hide_behind_dram_time(kernel):
    task = make_task(kernel, "4096x32768")
    few, enough = (task.default().replace(BLOCK_N=32768, num_warps=warps) for warps in (2, 16))
    assert assess(task, few).predicted_us > 1.5 * assess(task, enough).predicted_us


def test_misaligned_rows_spill_once_for_a_tile():
    study = load(ROOT / "studies" / "h100-sxm" / "gemm-2048x50257x768-bf16.json")
    task = make_task("gemm", study.problem.shape)
    # As Triton 3.6, which the study was measured with, compiles the default.
    usage = replace(assess(task, task.default()).usage, spill_bytes=744, compiled=True)
    predicted_us = assess(task, task.default(), usage).predicted_us
    assert predicted_us == pytest.approx(study.baselines["default"].time_us, rel=0.15)


def test_no_config_with_misaligned_rows_is_modeled_twice_off():
    study = load(ROOT / "studies" / "sweeps/h100-sxm/fit/gemm-1024x5001x768-bf16.json.gz")
    task = make_task("gemm", study.problem.shape)
    ratios = [assess(task, t.config).predicted_us / t.time_us for t in study.trials if t.time_us]
    assert 0.5 < min(ratios) <= max(ratios) < 2


def test_a_tile_too_large_for_its_registers_spills_in_every_step():
    def spill_cost_us(k):
        task = make_task("gemm", (2048, 50257, k))
        config = task.default().replace(BLOCK_N=256)
        usage = assess(task, config).usage
        spared = replace(usage, spill_bytes=0)
        return assess(task, config, usage).predicted_us - assess(task, config, spared).predicted_us

    assert spill_cost_us(4096) > 3 * spill_cost_us(1024)


def test_tiny_programs_are_bound_by_their_dispatch():
    study = load(ROOT / "studies" / "h100-sxm" / "softmax-131072x128-bf16.json")
    task = make_task("softmax", study.problem.shape)
    predicted_us = assess(task, task.default()).predicted_us
    assert predicted_us == pytest.approx(study.baselines["default"].time_us, rel=0.05)

import re

import pytest

from tests.support import make_task


@pytest.mark.parametrize("device", ["h100-sxm", "mi300x"])
@pytest.mark.parametrize(
    ("kernel", "shape"), [("softmax", "64x8192"), ("layernorm", "64x8192"), ("gemm", None)]
)
def test_no_knob_is_without_effect(pool, kernel, shape, device):
    task = make_task(kernel, shape, device=device)
    space = task.space()
    members = set(space.configs)
    pairs = {}
    for knob in space.knobs.keys() - {"variant"}:
        neighbours = (
            (config, config.replace(**{knob: value}))
            for config in sorted(
                members, key=lambda c: (abs(task.footprint(c).tile_elements - 8192), str(c))
            )
            for value in space.knobs[knob]
            if value != config[knob]
        )
        if pair := next((pair for pair in neighbours if pair[1] in members), None):
            pairs[knob] = [pool.submit(task, config) for config in pair]
    assert {"num_warps", "num_stages", "BLOCK_M", "BLOCK_N"} < pairs.keys()
    for knob, futures in pairs.items():
        first, second = (future.result().calls[0] for future in futures)
        assert (first.binary.digest, first.grid) != (second.binary.digest, second.grid), knob


@pytest.mark.parametrize(
    ("device", "shape", "variants"),
    [
        ("h100-sxm", "512x512x512", {"tiled", "persistent"}),
        ("h100-sxm", "512x512x1001", {"tiled"}),
        ("a100-80gb", "512x512x512", {"tiled"}),
    ],
)
def test_the_persistent_variant_is_offered_only_where_it_runs(device, shape, variants):
    assert set(make_task("gemm", shape, device=device).space().knobs["variant"]) == variants


def test_each_vendor_has_its_own_cap():
    nvidia, amd = (make_task("gemm", device=name).space().knobs for name in ("l4", "mi250x"))
    assert nvidia.keys() - amd.keys() == {"maxnreg"}
    assert amd.keys() - nvidia.keys() == {"waves_per_eu"}


def test_gemm_prefetches_through_parameters_that_are_tensor_maps(pool):
    task = make_task("gemm", (2048, 768, 3072), bias=True)
    config = task.default().replace(variant="persistent", programs_per_sm=1, EXTRA_N=64)
    ptx = pool.listing(task, config, "ptx")
    named = set(re.findall(r"mov\.b64 map, (\w+);", ptx))
    assert named == set(re.findall(r"\.param \.align \d+ \.b8 (\w+)\[128\]", ptx)[:3])

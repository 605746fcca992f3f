"""Run every path of every kernel on ragged shapes, under compute-sanitizer's memcheck.

python scripts/sanitize.py
"""

import os
import random
import sys

# With an allocation for each tensor, an overrun cannot land in a neighbour.
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
ROWS = [(19, 3), (24, 577), (301, 1001), (8, 20011), (3, 70000)]
# These have enough rows for FLAT and for LAG.
ROWS += [(8456, 77), (2120, 301), (220, 40008)]
PRODUCTS = [
    ((200, 264, 72), {"layout": "nt", "bias": True, "activation": "gelu_tanh"}),
    ((136, 200, 1048), {"layout": "tn", "batch": 3}),
    ((70, 101, 1064), {"layout": "nt", "bias": True}),
    ((33, 67, 1001), {"layout": "nn"}),
    ((72, 45, 8), {"layout": "tt", "batch": 2}),
]


def paths(task):
    """One config for each combination of the knobs that choose between code paths."""
    from tunekit.model.assess import assess

    configs = list(task.space().configs)
    random.Random(0).shuffle(configs)
    found = {}
    for config in configs:
        flags = [config.get(knob) for knob in ("variant", "SPLIT", "REALIGN", "SPLIT_STORE")]
        flags += [bool(config.get(knob)) for knob in ("EXTRA_N", "FLAT", "LAG")]
        flags.append(config.get("SPLIT_K", 1) > 1)
        flags.append(config["num_stages"] > 1)
        flags.append("variant" not in config and config["BLOCK_N"] < task.problem.shape[1])
        if tuple(flags) not in found and not assess(task, config).objection:
            found[tuple(flags)] = config
    return found.values()


def main():
    import torch

    from tunekit import registry
    from tunekit.compat.triton import load_binary
    from tunekit.compile.pool import CompilePool, cores
    from tunekit.core.kernel import Task
    from tunekit.core.launch import scratch
    from tunekit.measure.inputs import allocate, bind
    from tunekit.runtime.dispatch import describe_device

    device, pool = describe_device(torch.device("cuda", 0)), CompilePool(cores())
    tasks = [
        Task(kernel, kernel.problem(device, shape, "fp16", options), device)
        for kernel in map(registry.find, registry.names())
        if kernel.name == "gemm" or len(kernel.axes) == 2
        for shape, options in (PRODUCTS if kernel.name == "gemm" else [(s, {}) for s in ROWS])
    ]
    builds = [(task, pool.submit(task, config)) for task in tasks for config in paths(task)]
    launched = 0
    for task, future in builds:
        calls = future.result().calls
        temporaries = scratch(argument for call in calls for argument in call.arguments)
        operands = [*task.kernel.operands(task.problem), *temporaries]
        tensors = {operand.name: allocate(operand, "cuda") for operand in operands}
        for call in calls:
            kernel = load_binary(call.binary)
            kernel[call.grid](*bind(call.arguments, tensors))
            torch.cuda.synchronize()
        launched += bool(calls)
    pool.close()
    print(f"{launched} configs of {len(tasks)} problems ran on {device.product}")


if sys.argv[1:] == ["inside"]:
    main()
else:
    options = ["--error-exitcode", "1", "--target-processes", "application-only"]
    command = ["compute-sanitizer", *options, sys.executable, __file__, "inside"]
    os.execvpe(command[0], command, os.environ | UNCACHED)

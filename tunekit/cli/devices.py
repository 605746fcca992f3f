"""`tunekit occupancy` and `tunekit devices`."""

from typing import Annotated

from typer import Option

from tunekit import api
from tunekit.cli import console
from tunekit.cli.options import Json
from tunekit.core.problem import Unit
from tunekit.model import catalog

_UNITS: tuple[Unit, ...] = ("fp16", "tf32", "fp32")


def occupancy(
    device: Annotated[str, Option(metavar="D", help="cuda:N, or a name from `devices`.")],
    warps: Annotated[int, Option(metavar="N", help="Warps in a block; wavefronts on AMD.")],
    registers: Annotated[int, Option(metavar="N", help="Registers for each thread.")],
    shared: Annotated[int, Option(metavar="BYTES", help="Shared memory for each block.")] = 0,
    json: Json = False,
) -> None:
    """Count the blocks that fit on one SM, and say what would fit one more."""
    fit = api.occupancy(device, warps, registers, shared)
    if json:
        console.show_json(fit)
        return
    bounds = (f"{name} {'any' if bound is None else bound}" for name, bound in fit.bounds.items())
    blocks = f"{fit.blocks_per_sm} per SM" if fit.blocks_per_sm else "0: it cannot launch"
    console.show_facts(
        f"{warps} warps, {registers} registers and {shared} B shared on {device}",
        [
            ("blocks", f"{blocks}, limited by {' and '.join(fit.limiters)}"),
            ("occupancy", f"{fit.occupancy:.1%} ({fit.warps_per_sm} warps)"),
            ("bounds", ", ".join(bounds)),
            ("next step", fit.next_step),
        ],
    )


def devices(json: Json = False) -> None:
    """List the GPUs that can be modeled."""
    known = list(catalog.devices().values())
    if json:
        console.show_json(known)
        return
    console.show_table(
        "The catalog. Rates are dense peaks in TFLOP/s.",
        ["name", "arch", "SMs", "GiB", "L2 MiB", "GB/s", *_UNITS],
        (
            [
                device.name,
                device.arch.name,
                *map(str, (device.sms, device.memory_bytes >> 30, device.l2_bytes >> 20)),
                f"{device.dram_gbps:g}",
                *(f"{device.tflops[u]:g}" if u in device.tflops else "-" for u in _UNITS),
            ]
            for device in known
        ),
    )

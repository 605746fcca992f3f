"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunekit import registry
from tunekit.core.errors import InputError
from tunekit.core.settings import DEFAULT_TRIALS, SAMPLERS

KERNEL_HELP = f"{', '.join(registry.names())}, or your own Kernel as FILE.py:NAME or MODULE:NAME."
KernelName = Annotated[str, Argument(metavar="KERNEL", help=KERNEL_HELP)]
SHAPE_HELP = "ROWSxCOLS, or MxNxK for gemm."
Dtype = Annotated[
    str | None,
    Option(metavar="D", help="bf16, fp16 or fp32. Default: bf16, or fp16 on a card without it."),
]
Options = Annotated[
    list[str] | None,
    Option("--option", metavar="K=V", help="The rest of the problem, such as layout=nn."),
]
DeviceName = Annotated[
    str | None,
    Option(
        "--device",
        metavar="D",
        help="cuda:N, or a name from `devices`. Default: the first GPU, else h100-sxm.",
    ),
]
Sampler = Annotated[str, Option(metavar="NAME", help=f"One of: {', '.join(SAMPLERS)}.")]
Trials = Annotated[
    int | None,
    Option(
        metavar="N", help=f"Configs to evaluate. Default: up to {DEFAULT_TRIALS}; all for grid."
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]


def user_path(name: str, text: str) -> Path:
    # An unset shell variable must not stand for the current folder.
    if not text:
        raise InputError(f"{name} is empty: expected a path")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)

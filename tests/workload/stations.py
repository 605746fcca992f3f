"""Stations that pretend to measure, each on the next GPU model of a list."""

import os
from pathlib import Path

from msgspec.structs import replace

from tunekit.model import catalog
from tunekit.workload.job import Station

MODELS = ["h200", "a100-80gb", "a100-80gb"]


class Assorted(Station):
    def open(self, order):
        if isinstance(order.target, str):
            order = replace(order, target=catalog.find(_claim(order.environment["CLAIMS"])))
        return super().open(order)


def _claim(folder):
    for at, name in enumerate(MODELS):
        try:
            os.close(os.open(Path(folder, str(at)), os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            continue
        return name
    raise RuntimeError("no GPU is left")

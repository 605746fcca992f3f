"""What `calibrate` measured, in a file for each model of GPU."""

import warnings
from pathlib import Path
from typing import Final, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tunekit.core.device import Calibration, Device
from tunekit.core.errors import InputError
from tunekit.store.files import read_json, write_atomically
from tunekit.store.study import decode
from tunekit.store.winners import home

FORMAT_VERSION: Final = 1


class Record(Struct, frozen=True):
    schema_version: Literal[1]
    device: str
    product: str
    # A slice of a card has the card's name.
    sms: int
    calibration: Calibration


def path(device: Device) -> Path:
    return home() / "calibrations" / f"{device.name}.json"


def remember(device: Device, calibration: Calibration) -> Record:
    record = Record(FORMAT_VERSION, device.name, device.product, device.sms, calibration)
    write_atomically(path(device), msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    return record


def apply(device: Device) -> Device:
    """`device` with its stored calibration, if it has one. A damaged one costs a warning."""
    try:
        if not path(device).exists():
            return device
        document = read_json(path(device))
        record = decode(path(device), document, Record, FORMAT_VERSION, "calibration")
    except (InputError, OSError) as error:
        warnings.warn(f"tunekit skips a stored calibration: {error}", stacklevel=2)
        return device
    return replace(device, calibration=record.calibration) if record.sms == device.sms else device

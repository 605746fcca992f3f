"""Optuna's journal file, made to outlive a writer that is killed."""

import fcntl
import os
from pathlib import Path
from typing import Any, BinaryIO

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tunekit.store import files

_RECORD_START = b'{"op_code":'


def open_journal(path: Path) -> JournalStorage:
    files.prepare(path)
    with path.open("a+b") as file:
        file.seek(0)
        # Optuna would append to a file of any kind.
        if not _RECORD_START.startswith(file.read(len(_RECORD_START))):
            raise ValueError("it is not an Optuna journal")
    # Optuna does not export its locks' base class.
    lock: Any = _Lock(path)
    return JournalStorage(JournalFileBackend(str(path), lock))


class _Lock:
    """It ends with its process. Optuna's lock files stay, and hold up the next run for 30 s."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        self._file = self._path.open("r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            _drop_torn_record(self._file)
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        self._file.close()


def _drop_torn_record(file: BinaryIO) -> None:
    """Optuna reads past half a last line, but not once another has been appended to it."""
    file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
    if file.read() not in (b"", b"\n"):
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)

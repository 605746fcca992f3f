"""An object that lives in another process, so that its crash or hang costs one call.

It is a plain subprocess, not multiprocessing's: that re-imports the user's script, and refuses
to start from a daemon. Messages are pickled over a private socket pair.
"""

import contextlib
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from tunekit.core.errors import MachineError, TunekitError

_START = "import sys; sys.path[:] = sys.argv[3:]; from {} import serve; serve(*sys.argv[1:3])"


class ChildError(TunekitError):
    """A call raised. The process is still usable."""


class ChildDied(ChildError):
    """The process ended during a call."""


class ChildHung(ChildDied):
    """A call ran past its limit, and the process was killed."""


class Child:
    """Starts at once, and builds `factory` ("module:Class") with no arguments."""

    def __init__(self, factory: str, variables: Mapping[str, str] | None = None) -> None:
        environment = {**os.environ, **(variables or {})}
        # Nothing compiles or runs for a GPU under the interpreter.
        environment.pop("TRITON_INTERPRET", None)
        # With cudaMallocAsync, a captured graph would allocate at each replay, and be timed for it.
        for name in environment.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
            environment[name] = environment[name].replace("cudaMallocAsync", "native")
        try:
            # Compilers print whole listings when they fail; only the end is of use.
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        except OSError as error:
            raise MachineError(f"{error.strerror}. Make room, or set TMPDIR.") from None
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [factory, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START.format(__name__), *arguments],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                # Its own group: Ctrl-C reaches only us, and a kill takes its ptxas too.
                start_new_session=True,
            )
        ours.setblocking(True)
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, limit_s: float) -> Any:
        """A MachineError comes through as it is, since the call is not to blame for it."""
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(limit_s):
                self.kill()
                raise ChildHung(f"no answer in {limit_s:.3g} s")
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            raise ChildDied(self._exit_reason()) from None
        if failure:
            raise failure(result)
        return result

    def kill(self) -> None:
        """Safe from any thread; a call in progress raises ChildDied."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for stream in (self._connection, self._log, self._process.stdin):
            assert stream is not None
            stream.close()

    def _exit_reason(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.kill()
        code = self._process.returncode
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, 0))
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the process ended ({ending}){': ' + last if last else ''}"


def serve(factory: str, descriptor: str) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    module, _, name = factory.partition(":")
    target = getattr(importlib.import_module(module), name)()
    connection = Connection(int(descriptor))
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((None, getattr(target, method)(*arguments)))
        except MachineError as error:
            connection.send((MachineError, str(error)))
        except Exception as error:
            connection.send((ChildError, summarize(error)))


def _follow_parent() -> None:
    """End with the parent, however it ended, even from inside an endless kernel."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def summarize(error: BaseException) -> str:
    """One line for a trial's reason. Triton wraps the cause in quotations of the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    line = next(
        (line for line in lines if re.match(r"ptxas\S* fatal", line)), lines[0] if lines else ""
    )
    return (line if isinstance(error, TunekitError) else f"{type(error).__name__}: {line}")[:400]

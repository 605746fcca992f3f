"""Triton's private names. Tested on Triton 3.6 and the newest."""

import contextlib
import errno
import functools
import hashlib
import importlib
import json
import os
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.errors import TritonError
from triton.tools.tensor_descriptor import TensorDescriptor

from tunekit.compat.serialize import deserialize
from tunekit.core.binary import Binary, Source
from tunekit.core.device import Architecture
from tunekit.core.errors import MachineError, TunekitError
from tunekit.core.launch import Descriptor
from tunekit.core.problem import ITEM_BYTES

STREAM_SLOT = 3
# What a config raises if it does not compile or does not fit. A failed pass is a RuntimeError.
BUILD_ERRORS = (TritonError, RuntimeError)
# More than the files of one compile take.
_ROOM_BYTES = 2**22
# Hands Triton's hash of itself to a compiler process.
_KEY_VARIABLE = "_TUNEKIT_TRITON_KEY"


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def warm_compiler() -> None:
    """Do now what the first compile would: hash Triton's library, which takes up to a second."""
    if key := os.environ.get(_KEY_VARIABLE):
        triton.runtime.cache.triton_key = lambda: key
    triton.runtime.cache.triton_key()


def compiler_variables() -> dict[str, str]:
    """The environment that spares a child that hash, if this process has it already."""
    key = triton.runtime.cache.triton_key
    known = hasattr(key, "cache_info") and key.cache_info().currsize
    return {_KEY_VARIABLE: key()} if known else {}


def compile_source(source: Source, arch: Architecture) -> Any:
    """Compile for `arch`. It needs no GPU, but fails under TRITON_INTERPRET=1."""
    nvidia = arch.vendor == "nvidia"
    target = GPUTarget(
        "cuda" if nvidia else "hip", int(arch.name[3:]) if nvidia else arch.name, arch.lanes
    )
    attributes: dict[tuple[int], list[list[object]]] = {}
    for index, parameter in enumerate(source.parameters):
        if parameter.divisor > 1:
            attributes.setdefault((index,), []).append(["tt.divisibility", parameter.divisor])
        if parameter.near and not nvidia:
            attributes.setdefault((index,), []).append(["tt.pointer_range", 32])
    if source.serialized:
        function = deserialize(source.serialized)
    else:
        function = getattr(importlib.import_module(source.module), source.function)
    signature = {p.name: p.type for p in source.parameters}
    constants = {p.name: p.constant for p in source.parameters if p.type == "constexpr"}
    tree = ASTSource(function, signature, constants, attributes)
    return triton.compile(tree, target=target, options=with_fp_fusion(source.options))


def with_fp_fusion(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fused multiply-adds stay on unless the user turns them off. Triton 3.10's default is off."""
    chosen = "TRITON_DEFAULT_FP_FUSION" in os.environ
    return {"enable_fp_fusion": not chosen or triton.knobs.language.default_fp_fusion, **options}


def keep_listings() -> None:
    """In this process, cache the assembly too, even under TRITON_STORE_BINARY_ONLY."""
    triton.knobs.compilation.store_binary_only = False


def with_listings(compile_: Callable[[], Any]) -> Any:
    """The kernel, compiled again if another process has cached its binary alone."""
    if "llir" in (kernel := compile_()).asm:
        return kernel
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return compile_()


def cache_folder() -> str:
    return str(triton.knobs.cache.dir)


def require_room() -> None:
    """Raise unless the two folders that Triton writes to can take a compile's files."""
    folders = {"TMPDIR": tempfile.gettempdir, "TRITON_CACHE_DIR": cache_folder}
    for variable, find in folders.items():
        folder = "a temporary folder"
        try:
            Path(folder := find()).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(_ROOM_BYTES))
        except OSError as error:
            raise MachineError(
                f"Triton cannot write to {folder}: {error.strerror}. "
                f"Make room there, or set {variable} to another folder."
            ) from None


@contextlib.contextmanager
def machine_errors() -> Iterator[None]:
    """Raise MachineError in place of an error that is the machine's fault and not the kernel's."""
    try:
        yield
    except (TunekitError, triton.OutOfResources):
        raise
    except Exception as error:
        # On a full disk, ptxas and the C compiler fail in many ways, few of which say so.
        require_room()
        frames = traceback.walk_tb(error.__traceback__)
        modules = {frame.f_globals.get("__name__") for frame, _ in frames}
        cause = str(error).partition("\n")[0].partition(". ")[0]
        if "triton.runtime.build" in modules:
            if isinstance(error, subprocess.CalledProcessError):
                cause = f"{error.cmd[0]} failed"
            raise MachineError(
                f"Triton cannot build its launcher: {cause}. It needs a C compiler and Python's "
                "headers: install them (on Debian, gcc, libc6-dev and python3-dev), or set CC."
            ) from None
        if "triton.runtime.driver" in modules:
            raise MachineError(
                f"Triton cannot reach the GPU's driver: {cause}. Check that it is installed, or "
                "set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1."
            ) from None
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise MachineError(f"Triton cannot compile: {cause}") from None
        raise


def build_extension() -> None:
    """Build an empty C extension as Triton builds its launchers, past its cache."""
    with machine_errors(), tempfile.TemporaryDirectory(prefix="tunekit-") as folder:
        (source := Path(folder, "empty.c")).write_text("#include <Python.h>\n")
        build = importlib.import_module("triton.runtime.build")
        build._build("empty", str(source), folder, [], [], [], [])


def metadata(kernel: Any) -> dict[str, Any]:
    return dict(kernel.metadata._asdict())


def to_binary(kernel: Any) -> Binary:
    code = f"kernel.{'cubin' if 'cubin' in kernel.asm else 'hsaco'}"
    files = {
        "kernel.json": json.dumps(metadata(kernel), default=vars).encode(),
        code: kernel.kernel,
    }
    digest = hashlib.sha256(kernel.kernel + str(kernel.metadata.shared).encode()).hexdigest()
    return Binary(kernel.name, dict(kernel.src.signature), files, kernel.hash, digest)


def load_binary(binary: Binary) -> Any:
    """Load onto the current GPU. Keep the result: Triton 3.9 unloads what is collected."""
    with machine_errors(), tempfile.TemporaryDirectory(prefix="tunekit-") as folder:
        paths = {name: Path(folder, name) for name in binary.files}
        for name, content in binary.files.items():
            paths[name].write_bytes(content)
        source = SimpleNamespace(signature=dict(binary.signature), constants={})
        return load(CompiledKernel(source, paths, binary.key))


def load(kernel: Any) -> Any:
    kernel._init_handles()
    return kernel


def raw_launcher(kernel: Any, grid: tuple[int, int, int]) -> tuple[Any, list[Any]]:
    """A function that launches a loaded kernel, and the arguments to put before the kernel's own.

    The one at STREAM_SLOT is for the caller to fill. Pointers may be plain integers.
    """
    if not _calls_run_as_known(kernel.__class__):

        def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
            kernel[x, y, z](*arguments, stream=stream)

        return launch, [*grid, None]
    run, hooks = kernel.run, [kernel.packed_metadata, None, None, None]
    head = [*grid, None, kernel.function]
    if _passes_arguments_on(run):
        # Straight into C, past a wrapper that costs a microsecond.
        return run.launch, [*head, run.launch_cooperative_grid, run.launch_pdl, None, None, *hooks]
    return run, [*head, *hooks]


# A fork's or a nightly's version says little of its conventions. So these two call Triton's own
# wrappers on a stand-in, which records what the next layer would be given.
@functools.cache
def _calls_run_as_known(kind: Any) -> bool:
    """Whether `kernel[grid](...)` calls `kernel.run` as Triton 3.6 to 3.9 do."""
    calls, runtime = [], triton.knobs.runtime
    stand_in = SimpleNamespace(
        _init_handles=lambda: None,
        launch_metadata=lambda *_: "metadata",
        run=lambda *given: calls.append(given),
        function="function",
        packed_metadata="packed",
    )
    with contextlib.suppress(Exception):
        kind.__getitem__(stand_in, (1, 2, 3))("a", "b", stream="stream")
    hooks = runtime.launch_enter_hook, runtime.launch_exit_hook
    return calls == [(1, 2, 3, "stream", "function", "packed", "metadata", *hooks, "a", "b")]


def _passes_arguments_on(run: Any) -> bool:
    """Whether a launcher only puts two flags and no scratch memory in, as 3.6's does on NVIDIA."""
    fields = getattr(run, "__dict__", {})
    scratch = fields.get("global_scratch_size", 1) or fields.get("profile_scratch_size", 1)
    if scratch or "launch" not in fields:
        return False
    calls = []
    flags = {"launch_cooperative_grid": "cooperative", "launch_pdl": "pdl"}
    stand_in = SimpleNamespace(**fields | flags | {"launch": lambda *given: calls.append(given)})
    head, rest = (1, 2, 3, "stream", "function"), ("packed", "metadata", "enter", "exit", "a", "b")
    with contextlib.suppress(Exception):
        type(run).__call__(stand_in, *head, *rest)
    return calls == [(*head, *flags.values(), None, None, *rest)]


def descriptor_maker(descriptor: Descriptor) -> Callable[[Any], Any]:
    """Makes a tensor descriptor for a tensor, with the checks done once and for all."""
    operand = descriptor.operand
    item = SimpleNamespace(itemsize=ITEM_BYTES[operand.dtype], is_floating_point=True)
    base = SimpleNamespace(dtype=item, data_ptr=lambda: operand.align_bytes)
    geometry = map(list, (operand.shape, operand.strides, descriptor.block))
    fields = vars(TensorDescriptor(base, *geometry))

    def make(tensor: Any) -> Any:
        made = object.__new__(TensorDescriptor)
        made.__dict__ = {**fields, "base": tensor}
        return made

    return make


def descriptor_parameters(rank: int) -> int:
    """The PTX parameters that a descriptor becomes: its tensor map, shape and strides.

    0 for a Triton that is newer than the tests have seen.
    """
    release = tuple(map(int, triton.__version__.split(".")[:2]))
    return 1 + 2 * rank if release <= (3, 9) else 0


def cuobjdump(cubin: bytes, flag: str) -> str:
    """What Triton's bundled cuobjdump says of a cubin."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools.cuobjdump.path, flag, file.name]
        # It looks for the disassembler on the PATH.
        environment = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        cause = " ".join(done.stderr.split()) or f"exit status {done.returncode}"
        raise RuntimeError(
            f"cuobjdump {flag} failed: {cause}. If Triton's copy is older than this GPU, set "
            "TRITON_CUOBJDUMP_PATH and TRITON_NVDISASM_PATH to those of a newer CUDA."
        )
    return done.stdout

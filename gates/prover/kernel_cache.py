"""Runs the kernel from machine code that is kept on disk. Only a first run imports numba, to compile it.

numba's own cache takes half a second to load, and watches only one of the kernel's files for changes.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from interlock.controller.durable import write_atomically
from interlock.gates.prover import kernel_layout as k
from interlock.gates.prover.intervals import propagate
from interlock.gates.prover.program import Program

_HERE = Path(__file__).parent
_ENTRY = "interlock_explore"
# numba's calling convention: a status is returned, and the first two arguments take the result and any exception.
_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_double] * 2, ctypes.c_int64)


def explore(code: k.Code, work: k.Work, effort: float, bar: float, at_root: bool) -> int:
    """Calls `kernel_branch.explore`, and lets other threads run meanwhile."""
    left, raised = ctypes.c_int64(), ctypes.c_void_p()
    if load_kernel()(ctypes.byref(left), ctypes.byref(raised), _table(code), _table(work), effort, bar, at_root):
        raise RuntimeError("the prover's kernel raised an exception")
    return left.value


def _table(fields: k.Code | k.Work) -> Any:
    words: list[Any] = []
    for field, kind in zip(fields, _kinds()[type(fields)], strict=True):
        assert _kind(field) == kind, "the kernel would misread this array"
        words += [field.ctypes.data, *field.shape, *field.strides] if isinstance(field, np.ndarray) else [field]
    return (ctypes.c_int64 * len(words))(*words)


def _kind(field: Any) -> Any:
    return (field.dtype, field.ndim, field.flags.c_contiguous) if isinstance(field, np.ndarray) else type(field)


@functools.cache
def _kinds() -> dict[type, list[Any]]:
    return {type(fields): [_kind(field) for field in fields] for fields in _example()}


def _example() -> tuple[k.Code, k.Work]:
    program = Program(1, 1, ())
    layout = k.lay_out(program, propagate(program, np.zeros(1), np.ones(1)), [], np.zeros(0, dtype=np.int64), False)
    return layout.code, layout.work()


@functools.cache
def load_kernel() -> Callable[..., int]:
    """On a first run this compiles, so it is best called before a time limit starts."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*processor, opt=3, jit=True)
    sources = sorted(
        [*_HERE.glob("kernel_*.py"), *(_HERE / f"{name}.py" for name in ("curves", "intervals", "program"))]
    )
    digest = hashlib.sha256(repr(processor).encode() + b"".join(path.read_bytes() for path in sources))
    folder = cache_folder()
    path = folder and folder / f"prover-{digest.hexdigest()[:16]}.o"
    machine_code = _read(path)
    if machine_code is None:
        machine_code = _compile(machine)
        with contextlib.suppress(OSError):  # A full disk costs only the next run's time.
            if path:
                write_atomically(path, hashlib.sha256(machine_code).digest() + machine_code, 0o644)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    address = engine.get_function_address(_ENTRY)
    engine.detach()  # The code lives as long as the engine, so that is never freed.
    return _C_FUNCTION(address)


def _read(path: Path | None) -> bytes | None:
    """None unless the file is whole: damaged code might prove anything."""
    try:
        content = path.read_bytes() if path else b""
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _compile(machine: llvm.TargetMachine) -> bytes:
    from interlock.gates.prover import kernel_branch, kernel_jit

    text, name = kernel_jit.entry_point(kernel_branch.explore, *_example())
    module = llvm.parse_assembly(text)
    module.get_function(name).name = _ENTRY
    return bytes(machine.emit_object(module))


def cache_folder() -> Path | None:
    """The first place that can be written."""
    chosen = [Path(os.environ[key].split(":")[0]) for key in ("NUMBA_CACHE_DIR", "CACHE_DIRECTORY") if os.getenv(key)]
    home = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "interlock"  # noqa: PTH111 (no raise)
    shared = Path(tempfile.gettempdir()) / f"interlock-{os.getuid()}"
    for base in (*chosen, _HERE / "__pycache__", home, shared):
        try:
            base.mkdir(0o700 if base == shared else 0o755, parents=True, exist_ok=True)
            # The cache is code: a folder that someone else made or can write is not used.
            if base == shared and (base.lstat().st_uid != os.getuid() or base.lstat().st_mode & 0o077):
                continue
            tempfile.TemporaryFile(dir=base).close()
        except OSError:
            continue
        return base
    return None

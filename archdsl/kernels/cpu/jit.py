"""Compiles routines with LLVM, and keeps their machine code on disk."""

import ctypes
import hashlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from llvmlite import binding, ir

from ...support.files import cache_folder
from .scalars import WORD, Int, word, writing
from .target import Target, current
from .vectors import Pointer, from_bits


class Function(Int):
    """The address of another routine. Calling by address compiles it once for all its callers."""

    def __call__(self, *arguments: Any) -> Int:
        words = [word(each.address if isinstance(each, Pointer) else each) for each in flattened(arguments)]
        kind = ir.FunctionType(WORD, [WORD] * len(words))
        return Int(writing.builder.call(writing.builder.inttoptr(self.value, kind.as_pointer()), words))


# The kinds of parameter and of field, each with what a kernel makes of its word. A NamedTuple of them is one too.
Count = Annotated[Any, Int]
Code = Annotated[Any, Function]
Floats = Annotated[Any, Pointer]
Doubles = Annotated[Any, lambda value: Pointer(value, torch.float64)]
Words = Annotated[Any, lambda value: Pointer(value, torch.int64)]
Real = Annotated[Any, from_bits]  # a float in every lane, which the caller passes as its `float_bits`


def float_bits(number: float) -> int:
    return int.from_bytes(ctypes.c_float(number), sys.byteorder)


def flattened(values: tuple[Any, ...]) -> list[Any]:
    flat = []
    for value in values:
        if isinstance(value, tuple):
            flat += flattened(value)
        else:
            flat.append(value)
    return flat


@cache
def _fields(structure: Any) -> list[Any]:
    return list(get_type_hints(structure, include_extras=True).values())


def size_of(kind: Any) -> int:
    """In words."""
    return sum(map(size_of, _fields(kind))) if isinstance(kind, type) else 1


def assemble(kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, type):
        return kind(*(assemble(field, words) for field in _fields(kind)))
    return kind.__metadata__[0](next(words))


def read(kind: Any, table: Pointer) -> Any:
    """The structure that lies at `table`."""
    return assemble(kind, (table[index].value for index in range(size_of(kind))))


@cache
def version() -> str:
    """Changes with any kernel, and with LLVM."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(repr(binding.llvm_version_info).encode() + b"".join(map(Path.read_bytes, files))).hexdigest()[
        :12
    ]


def _machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    kind = binding.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)


_compiler = cache(_machine)


@cache
def _engine() -> Any:
    """It owns its machine, and all the code that has been loaded."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(current()))


_lock = threading.RLock()
DIGEST = 32  # bytes


def _stored(path: Path) -> bytes | None:
    """A file starts with the digest of its name and its code, so a damaged or misplaced one is never run."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(path.name.encode() + content[DIGEST:]).digest() == content[:DIGEST]:
            return content[DIGEST:]
    return None


def _store(path: Path, code: bytes) -> None:
    """The digest makes locks and syncs needless: a reader takes half a file for none, and compiles."""
    with (
        suppress(OSError),
        open(os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "wb") as file,
    ):
        file.write(hashlib.sha256(path.name.encode() + code).digest() + code)
        file.truncate()


class Routine:
    """A function to compile. Its positional parameters arrive when it runs, and its keywords are constants in its code.

    `routine(**constants)` is the address of that variant for the current target.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self.kinds = [parameter.annotation for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
        self._addresses: dict[Any, int] = {}

    def __call__(self, **constants: Any) -> int:
        key = current(), *constants.items()
        if (address := self._addresses.get(key)) is None:
            with _lock:
                address = self._addresses[key] = self._addresses.get(key) or self._load(key, constants)
        return address

    def _load(self, key: object, constants: dict[str, Any]) -> int:
        code = self.function.__code__
        # A routine from outside this folder isn't covered by the version.
        identity = self.function.__module__, self.function.__qualname__, key, _source_digest(code.co_filename)
        name = f"{self.function.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"
        path = cache_folder(f"kernels-{version()}") / f"{name}.o"
        if (machine_code := _stored(path)) is None:
            machine_code = _compiler(current()).emit_object(self._optimized(name, constants))
            _store(path, machine_code)
        _engine().add_object_file(binding.ObjectFileRef.from_data(machine_code))
        _engine().finalize_object()
        return _engine().get_function_address(name)

    def assembly(self, **constants: Any) -> str:
        """For any target, whether or not this CPU can run it."""
        with _lock:
            return _compiler(current()).emit_assembly(self._optimized(self.function.__name__, constants))

    def _words(self) -> int:
        return sum(map(size_of, self.kinds))

    def _arguments(self, words: Iterator[Any]) -> list[Any]:
        return [assemble(kind, words) for kind in self.kinds]

    def _optimized(self, name: str, constants: dict[str, Any]) -> Any:
        machine, module = _compiler(current()), ir.Module()
        module.triple, module.data_layout = current().triple, str(machine.target_data)
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * self._words()), name)
        entry, start = function.append_basic_block(), function.append_basic_block()
        writing.entry, writing.builder = ir.IRBuilder(entry), ir.IRBuilder(start)
        self.function(*self._arguments(iter(function.args)), **constants)
        writing.builder.ret(WORD(0))
        writing.entry.branch(start)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        # Kernels choose their own vectors and unrolling.
        options = binding.create_pipeline_tuning_options(1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
        return parsed


@cache
def _source_digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if os.path.isfile(file) else os.urandom(8).hex()


class Worker(NamedTuple):
    number: Count
    workers: Count
    scratch: Floats  # this thread's own memory, which lasts until the kernel returns

    def share(self, total: Any) -> tuple[Int, Int]:
        """The range of `total` items that falls to this worker."""
        return total * self.number // self.workers, total * (self.number + 1) // self.workers


class Kernel(Routine):
    """A routine that each of several workers runs. It takes a job, which is a NamedTuple, and a `Worker`."""

    def _words(self) -> int:
        return 1 + size_of(Worker)

    def _arguments(self, words: Iterator[Any]) -> list[Any]:
        return [read(self.kinds[0], assemble(Words, words)), assemble(Worker, words)]

"""Mutants of the backend `cupy`: of its CUDA files, and of the formulas that its ops generate.

Only what an op launches is edited, and not the copies by which its operands come and go.
`ptx.cuh` is left alone, since it is assembly. The search draws no blocks, dropout or sparse
operands, so what only those reach is left alone too.
"""

import random
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from time import monotonic, process_time
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.kernels.mutation import WholeSource
from benchmarks.mutants.cuda_reach import INCLUDE, Definition, find_reached, read_file
from benchmarks.mutants.cuda_rules import list_edits
from benchmarks.mutants.record import Mutant
from benchmarks.mutants.search.calls import list_generators
from benchmarks.mutants.subject import DoesNotCompile, Effort, Site, draw_calls
from opcheck.backends.base import Backend
from opcheck.backends.cupy import device
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.cupy.compiler import CompileError, Source
from opcheck.backends.cupy.staging import staging
from opcheck.core import gpus
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.reference.ops import OPS

Load = Callable[[Source, bool], Any]
_FORMULAS = "formulas of "
# In a formula's code, its statements follow the references to its outputs.
_STATEMENTS = re.compile(r"(?s)(.*= outputs_\[\d+\];\n)(.*)(;\n  \}\n\};)")
# Compiling takes most of a search's time. It may compile so many kernels at first, and so many by
# its end, which keeps some for the sizes that come up rarely. Calls that need more are left out.
_FIRST_KERNELS, _MOST_KERNELS = 10, 32
_WIDE = ("float32", "float32", "float64")


class CudaKernels:
    name = "cuda"

    def __init__(self) -> None:
        self._has_context = False
        self.on_gpu = gpus.find_gpu() == gpus.NVIDIA
        self.effort = Effort(300, 2**20, 6, 8) if self.on_gpu else Effort(60, 2**13, 8, 30)

    def list_dtypes(self, op: str) -> tuple[str, ...]:
        return OPS[op].spec.dtypes

    def choose_dtypes(self, mutant: Mutant) -> list[str]:
        """Mostly one wide and one 16-bit type, so that each compiled kernel serves many calls."""
        chance, own = random.Random(mutant.name), self.list_dtypes(mutant.op)
        wide = "float64" if mutant.edit.new.startswith("float") else chance.choice(_WIDE)
        integers = [dtype for dtype in own if "int" in dtype][:1]
        return [wide, chance.choice(HALF_DTYPES)] * 2 + integers

    def read_clock(self) -> float:
        return (monotonic() if self.on_gpu else process_time()) - self.on_gpu * sum(_load_seconds)

    def list_hosts(self) -> list[str]:
        return [op for op in list_generators() if op in Cupy.ops]

    def survey(self, host: str) -> set[Source]:
        """The kernels that an op would launch. None is compiled or run."""
        sources, backend = set(), Cupy()

        def note(source: Source, _: bool) -> Any:
            sources.add(source)
            return _skip

        _load_in_ops(backend, note)
        memory = SimpleNamespace(
            alloc=lambda size: SimpleNamespace(ptr=256),
            alloc_pinned_memory=lambda size: np.zeros(size, np.uint8),
        )
        with (
            patch.multiple(device, cupy=SimpleNamespace(cuda=memory), finish=_skip),
            patch.multiple(
                device, _load_function=lambda *_: _skip, get_architecture=lambda: "sm_90"
            ),
            patch.object(device, "get_max_shared_bytes", lambda: 227 * 1024),
            patch.object(staging, "read", lambda x: np.ones(x.shape, int)),
        ):
            count = 24 if len(OPS[host].spec.signature.parameters) > 1 else 4
            for call in draw_calls(OPS[host].spec, self.list_dtypes(host), count, 2**11):
                backend.execute(call)
        return sources

    def list_sites(self, surveys: Mapping[str, Any]) -> Iterator[Site]:
        by_definition: dict[Definition, dict[str, None]] = defaultdict(dict)
        by_statement: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for op, sources in surveys.items():
            for source in sources:
                for definition in find_reached(source):
                    by_definition[definition][op] = None
                for statement in _split_formula(source):
                    by_statement[_FORMULAS + OPS[op].spec.family, statement.strip()][op] = None
        by_line = {(d.file, n): ops for d, ops in by_definition.items() for n in d.lines}
        for file in sorted({file for file, _ in by_line}):
            for edit in list_edits(file, read_file(file)):
                if ops := by_line.get((file, edit.line)):
                    yield Site(edit, [(op, "") for op in ops])
        for (file, statement), ops in sorted(by_statement.items()):
            if not re.fullmatch(r"\w+ = \w+", statement):  # a copy
                for edit in list_edits(file, statement, is_formula=True):
                    yield Site(edit, [(op, statement) for op in ops])

    def load_original(self, mutant: Mutant) -> Backend:
        backend = Cupy() if self.on_gpu else resolve_name("tests.emulator.backend:Emulated")()
        if self.on_gpu and not self._has_context:
            backend.setup()
            if reason := backend.missing():  # it starts the context, before any clock runs
                raise RuntimeError(f"`cupy` cannot run: {reason}")
            self._has_context = True
        return backend

    def plant(self, mutant: Mutant) -> "_Planted":
        return _Planted(mutant, self.load_original(mutant))


class _Planted:
    has_run = False
    progress: float | None = None

    def __init__(self, mutant: Mutant, backend: Any) -> None:
        self._mutant, self.backend = mutant, backend
        self._edited: dict[Source, Source] = {}
        self._compiled: set[Source] = set()
        device._load_function = _load_untimed  # type: ignore[assignment]
        _load_in_ops(backend, self._load)

    def _load(self, source: Source, needs_much_shared: bool) -> Any:
        if source not in self._edited:
            self._edited[source] = self._edit(source)
        if (edited := self._edited[source]) != source:
            if self.progress is not None and edited not in self._compiled:
                allowed = _FIRST_KERNELS + self.progress * (_MOST_KERNELS - _FIRST_KERNELS)
                if len(self._compiled) >= allowed:
                    self.has_run = False
                    raise NotImplementedError("the search has compiled enough kernels")
            self._compiled.add(edited)
            self.has_run = True
        try:
            return _load_untimed(edited, needs_much_shared)
        except CompileError:
            if edited == source:
                raise
            raise DoesNotCompile from None

    def _edit(self, source: Source) -> Source:
        edit, statement = self._mutant.edit, self._mutant.kernel
        if statement:
            if not (parts := _STATEMENTS.fullmatch(source.generated)):
                return source
            own = (
                edit.apply(statement) if s.strip() == statement else s for s in parts[2].split(";")
            )
            return source._replace(generated=parts[1] + ";".join(own) + parts[3])
        if not any(d.file == edit.file and edit.line in d.lines for d in find_reached(source)):
            return source
        seen = set()

        def include(match: re.Match[str]) -> str:
            if (file := match[1]) in seen:
                return ""
            seen.add(file)
            text = edit.apply(read_file(file)) if file == edit.file else read_file(file)
            return INCLUDE.sub(include, text.replace("#pragma once", ""))

        return WholeSource(source.file, source.entry, INCLUDE.sub(include, source.text))


_load_function = device._load_function
_loaded: dict[tuple[Source, bool], Any] = {}
_load_seconds: list[float] = []


def _load_untimed(source: Source, needs_much_shared: bool) -> Any:
    """Stop the clock that ends a hung call, since compiling is no hang."""
    if (source, needs_much_shared) not in _loaded:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        began = monotonic()
        _loaded[source, needs_much_shared] = _load_function(source, needs_much_shared)
        _load_seconds.append(monotonic() - began)
        signal.setitimer(signal.ITIMER_REAL, left)
    return _loaded[source, needs_much_shared]


def _split_formula(source: Source) -> list[str]:
    parts = _STATEMENTS.fullmatch(source.generated)
    return parts[2].split(";") if parts else []


def _skip(*_: Any) -> None:
    pass


def _load_in_ops(backend: Any, load: Load) -> None:
    """Have `load` find the kernels that the backend launches in its forward and backward passes."""

    @contextmanager
    def loading() -> Iterator[None]:
        before, device._load_function = device._load_function, load  # type: ignore[assignment]
        try:
            yield
        finally:
            device._load_function = before

    tape = backend._adapter.tape_type
    passes = {name: loading()(getattr(tape, name)) for name in ("forward", "accumulate")}
    backend._adapter.tape_type = type("Tape", (tape,), passes)

"""Faults planted in the CUDA source of the backend `cupy`. With no GPU they run on the emulator."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.kernels.adapter import as_function
from benchmarks.kernels.fault import Kind, Witness
from benchmarks.kernels.parts import Kernel
from opcheck.backends.base import Backend
from opcheck.backends.cupy import compiler, device
from opcheck.core.call import Call, Outcome
from opcheck.core.dtypes import DEFAULT_FLOATS

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class WholeSource(compiler.Source):
    """Its generated code holds its files too."""

    @property
    def text(self) -> str:
        return self.generated


@dataclass(frozen=True)
class Mutation:
    """`new` replaces `old` in every kernel that holds it. The twin is the backend as it is.

    device: "cuda" for one that the emulator cannot show, such as a race.
    """

    op: str
    kind: Kind
    old: str
    new: str
    witness: Witness
    dtypes: tuple[str, ...] = DEFAULT_FLOATS
    device: str = "any"

    def missing(self) -> str | None:
        if torch.cuda.is_available():
            return None
        return "a GPU" if self.device == "cuda" else None if shutil.which("g++") else "g++"

    def kernel(self, faulty: bool) -> Kernel:
        """It takes and returns PyTorch's tensors on the CPU."""
        return as_function(self.backend(faulty), self.op)

    def backend(self, faulty: bool) -> Backend:
        on_gpu = torch.cuda.is_available()
        kind = "opcheck.backends.cupy.backend:Cupy" if on_gpu else "tests.emulator.backend:Emulated"
        backend = resolve_name(kind)()
        if faulty:
            backend.execute = self._planted(backend.execute)
        return backend

    def _planted(self, execute: Callable[[Call], Outcome]) -> Callable[[Call], Outcome]:
        def faulty(call: Call) -> Outcome:
            with _loading(lambda source: _edited(source, self.old, self.new)):
                return execute(call)

        return faulty


@contextmanager
def _loading(edit: Callable[[compiler.Source], compiler.Source]) -> Iterator[None]:
    load: Any = device._load_function
    with patch.object(device, "_load_function", lambda source, *more: load(edit(source), *more)):
        yield


@cache
def _edited(source: compiler.Source, old: str, new: str) -> compiler.Source:
    text = _expanded(source.text, set())
    return WholeSource(source.file, source.entry, text.replace(old, new)) if old in text else source


def _expanded(text: str, seen: set[str]) -> str:
    def included(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _expanded((compiler.FOLDER / match[1]).read_text(), seen)

    return _INCLUDE.sub(included, text.replace("#pragma once", ""))

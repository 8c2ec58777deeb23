"""Mutants of the sound Python kernels."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from time import process_time
from types import FrameType
from typing import Any

from benchmarks.kernels import sound
from benchmarks.mutants.python_rules import list_edits
from benchmarks.mutants.record import Mutant
from benchmarks.mutants.search.calls import list_generators
from benchmarks.mutants.subject import DoesNotCompile, Effort, Site, draw_calls
from opcheck.backends.base import Backend
from opcheck.backends.torch.function import FunctionBackend
from opcheck.core.call import Call, Outcome
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.reference.ops import OPS

_FOLDER = Path(sound.__file__).parent
# These wrap a kernel, and are no part of its algorithm.
_WRAPPERS = ("_floating", "_mapped", "checked", "fused")
_BODY = ("__code__", "__defaults__", "__kwdefaults__")
# A compiler would have found these.
_STATIC_ERRORS = ("NameError", "UnboundLocalError", "AttributeError", "TypeError")


class PythonKernels:
    name, on_gpu = "python", False
    effort = Effort(calls=800, elements=2**18, seconds=5, patience=10)

    def __init__(self) -> None:
        self._kernels = sound.sound_kernels()

    def list_dtypes(self, op: str) -> tuple[str, ...]:
        return DEFAULT_FLOATS

    def choose_dtypes(self, mutant: Mutant) -> tuple[str, ...]:
        return DEFAULT_FLOATS

    def read_clock(self) -> float:
        return process_time()

    def list_hosts(self) -> list[str]:
        return [name for name, (op, _) in self._kernels.items() if op in list_generators()]

    def survey(self, host: str) -> set[tuple[str, int]]:
        """The lines that it runs. A function's signature counts as run with it."""
        lines, folder = set(), str(_FOLDER)

        def trace(frame: FrameType, *_: Any) -> Any:
            if not frame.f_code.co_filename.startswith(folder):
                return None
            lines.add((frame.f_code.co_filename[len(folder) + 1 :], frame.f_lineno))
            return trace

        op, backend = self._kernels[host][0], self._load(host)
        for call in draw_calls(OPS[op].spec, DEFAULT_FLOATS, 16, 2**10):
            sys.settrace(trace)
            backend.execute(call)
            sys.settrace(None)
        return lines

    def list_sites(self, surveys: Mapping[str, Any]) -> Iterator[Site]:
        hosts = defaultdict(list)
        for name, lines in surveys.items():
            for line in lines:
                hosts[line].append((self._kernels[name][0], name))
        for path in sorted(_FOLDER.glob("[a-z]*.py")):
            text = path.read_text()
            functions = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef))
            heads = {n: f.lineno for f in functions for n in range(f.lineno, f.body[0].lineno)}
            for edit in list_edits(path.name, text, _WRAPPERS):
                if own := hosts.get((path.name, heads.get(edit.line, edit.line))):
                    yield Site(edit, own)

    def load_original(self, mutant: Mutant) -> Backend:
        return self._load(mutant.kernel)

    def plant(self, mutant: Mutant) -> "_Planted":
        return _Planted(mutant, self._load(mutant.kernel))

    def _load(self, name: str) -> Backend:
        return FunctionBackend(*self._kernels[name], "cpu", None)


class _Planted:
    """The function's body is exchanged for each call, since other modules hold the function."""

    has_run = True
    progress: float | None = None

    def __init__(self, mutant: Mutant, backend: Any) -> None:
        edit, self.backend = mutant.edit, backend
        module = import_module(f"{sound.__name__}.{Path(edit.file).stem}")
        tree = ast.parse(edit.apply((_FOLDER / edit.file).read_text()))
        definition: Any = next(n for n in reversed(tree.body) if n.lineno <= edit.line)
        scope = dict(vars(module))
        exec(compile(ast.Module([definition], []), edit.file, "exec"), scope)
        self._function, self._other = vars(module)[definition.name], scope[definition.name]
        self._execute, backend.execute = backend.execute, self._execute_mutant

    def _execute_mutant(self, call: Call) -> Outcome:
        self._exchange()
        try:
            outcome = self._execute(call)
        finally:
            self._exchange()
        is_static = outcome.error and outcome.error.message.startswith(_STATIC_ERRORS)
        if is_static and self.progress is not None:
            raise DoesNotCompile
        self.has_run = not (outcome.error and outcome.error.kind == "unsupported")
        return outcome

    def _exchange(self) -> None:
        for name in _BODY:
            own = getattr(self._function, name)
            setattr(self._function, name, getattr(self._other, name))
            setattr(self._other, name, own)

"""Renders a spec as a script. This runs in the backend's process, which knows the kernels."""

import inspect
import math
import os
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from jinja2.nodes import Macro

from opcheck.backends.base import Backend, apply_setting
from opcheck.backends.heap import poison_heap
from opcheck.core import case
from opcheck.core.call import Call
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name
from opcheck.core.result import GRADIENT
from opcheck.core.steps import Steps, Upload, list_run_names
from opcheck.tools.repro.kernels import KernelWriter
from opcheck.tools.repro.libraries import Library, choose_library, is_a
from opcheck.tools.repro.source import (
    IMPORTS,
    Code,
    Namespace,
    find_undefined_names,
    indent,
    is_shipped,
    quote,
)
from opcheck.tools.repro.spec import MARK, REPORT_INSTEAD, NoScript, ReproSpec, name_data

# The variables of script.py.jinja, which no kernel may be named.
_SCRIPT_NAMES = """
    DATA DEVICE OUTPUTS backend backward_kernel first flags found later ops output runs t toggle
    upstream
""".split()  # noqa: SIM905
# A race may hide in a few runs.
_MIN_REPEATS = 50


def render_drafts(spec: ReproSpec, folder: Path, backend: Backend) -> list[str]:
    """Return the scripts that may show the fault from `folder`, the plainest first."""
    has_hooks = any(_overrides(backend, hook) for hook in ("setup", "switched", "compile"))
    through_class = [False] if is_shipped(type(backend)) else [True] if has_hooks else [False, True]
    library = choose_library(backend)
    if spec.call.mode == case.JVP and not library.has_autograd:
        raise NoScript(f"opcheck itself calls the backend's `jvp`. {REPORT_INSTEAD}")
    if not (library.has_autograd or library.has_backward_kernel(spec.call)):
        if any(tensor.startswith((GRADIENT, "backward")) for tensor in spec.tensors):
            raise NoScript(f"opcheck itself calls the backend's `vjp`. {REPORT_INSTEAD}")
        spec = replace(spec, runs_backward=False)
    with apply_setting(backend, spec.call.setting):
        texts = (_Script(spec, folder, library, way).render() for way in through_class)
        return list(dict.fromkeys(texts))


class _Script:
    """One draft. Each macro of the helper templates defines a function that it may need."""

    def __init__(
        self, spec: ReproSpec, folder: Path, library: Library, through_class: bool
    ) -> None:
        self._spec, self._folder, self._library = spec, folder, library
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("opcheck.tools.repro"),
            undefined=jinja2.StrictUndefined,
            finalize=lambda value: self._namespace.express(value),  # so text never becomes code
            keep_trailing_newline=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"code": Code, "indent": indent, "comment": _escape_comment}
        self._helper_files = ["helpers.py.jinja", f"{library.template}.py.jinja"]
        functions = [prefix + name for prefix in spec.calls for name in ("inputs", "kernel")]
        self._namespace = Namespace([*_SCRIPT_NAMES, *functions, *self._list_helpers()])
        self._writer = KernelWriter(library, self._namespace, through_class)

    def render(self) -> str:
        """Render again and again, each time adding the imports and helpers that the text lacks."""
        namespace, context, helpers = self._namespace, self._make_context(), dict[str, Any]()
        for file in self._helper_files:
            helpers |= vars(self._templates.get_template(file).make_module(context))
        while True:
            imports = sorted(namespace.imports, key=lambda line: (line.startswith("from"), line))
            text = self._templates.get_template("script.py.jinja").render(
                context,
                standard_imports=[Code(line) for line in imports if _is_standard(line)],
                other_imports=[Code(line) for line in imports if not _is_standard(line)],
                folders=[_make_relative(own, self._folder) for own in namespace.folders],
                definitions=namespace.definitions,
            )
            if not (names := find_undefined_names(text)):
                return text
            for name in names:
                if name in IMPORTS:
                    namespace.imports.add(IMPORTS[name])
                elif name in helpers:
                    namespace.definitions.append(Code(helpers[name]().rstrip()))
                else:
                    raise NoScript(f"its library has no `{name}` in a script. {REPORT_INSTEAD}")

    def _list_helpers(self) -> list[str]:
        folder = Path(__file__).with_name("templates")
        texts = ((folder / file).read_text(encoding="utf-8") for file in self._helper_files)
        return [m.name for text in texts for m in self._templates.parse(text).find_all(Macro)]

    def _make_context(self) -> dict[str, Any]:
        spec, call, library = self._spec, self._spec.call, self._library
        backend, buffers = library.backend, call.buffers.items()
        is_by_hand = spec.runs_backward and library.has_backward_kernel(call)
        # The script sets the flags behind a shipped backend's own toggles, and needs no variable.
        toggles = {
            name: value
            for name, value in call.setting.items()
            if value is not None and not (is_shipped(type(backend)) and name.startswith("OPCHECK_"))
        }
        own_variables = {n: os.environ[n] for n in library.variables if n in os.environ}
        kernel: Any = None if call.graph else self._writer.get_kernel(call)
        with kernel.settings() if is_a(kernel, "Variant") else nullcontext():
            settings = list(map(Code, library.list_settings(call)))
        return {
            "mark": Code(MARK),
            "spec": spec,
            "library": library,
            "modes": case,
            "variables": {**spec.variables, **own_variables},
            "toggles": toggles,
            "settings": settings,
            "calls": [self._describe_call(prefix, own) for prefix, own in spec.calls.items()],
            "backward_body": is_by_hand and self._writer.write_backward(call),
            # This comes after the kernels, since writing them tells whether the class is needed.
            "backend_class": self._writer.needs_class and self._locate_class(type(backend)),
            "has_switches": bool(toggles) and _overrides(backend, "switched"),
            "has_compile_hook": _overrides(backend, "compile"),
            "requires_grad": [name for name, buffer in buffers if buffer.requires_grad],
            "float_inputs": [
                name
                for name, buffer in buffers
                if get_dtype_name(buffer.base.dtype) in FLOAT_DTYPES and not buffer.is_state
            ],
            "run_names": _name_runs(spec.steps),
            "rounds": math.ceil(_MIN_REPEATS / len(list_run_names(spec.steps))),
            "poison_heap": poison_heap,
        }

    def _describe_call(self, prefix: str, call: Call) -> dict[str, Any]:
        tensors = {
            name: Code(self._library.format_tensor(name_data(prefix, name), buffer))
            for name, buffer in self._spec.name_buffers(call).items()
        }
        return {
            "prefix": Code(prefix),
            "tensors": tensors,
            "owners": call.find_owners(),
            "arguments": list(call.buffers),
            "body": self._writer.write_forward(call),
        }

    def _locate_class(self, kind: type) -> tuple[str, str]:
        """Make a backend's class importable, and return its module's name and its own."""
        file = Path(inspect.getfile(kind))
        # A file that follows -b is loaded under a name of opcheck's.
        module = file.stem if kind.__module__.startswith("opcheck_backend_") else kind.__module__
        self._namespace.add_folder(module, file)
        return module, kind.__name__


def _overrides(backend: Backend, method: str) -> bool:
    return not is_shipped(next(kind for kind in type(backend).__mro__ if method in vars(kind)))


def _name_runs(steps: Steps) -> dict[str, Code]:
    """Give each of a scenario's runs the name of a variable."""
    runs = [step.run for step in steps if isinstance(step, Upload)]
    return {run: Code(re.sub(r"\W", "_", f"run_{run}") if runs[1:] else "run") for run in runs}


def _escape_comment(text: str) -> Code:
    return Code(quote(text)[1:-1].rstrip())


def _is_standard(statement: str) -> bool:
    return statement.split()[1].partition(".")[0] in sys.stdlib_module_names


def _make_relative(path: Path, folder: Path) -> str:
    """Return the path from the folder, unless the two share only the root."""
    is_near = len(os.path.commonpath([path, folder])) > 1
    return os.path.relpath(path, folder) if is_near else str(path)

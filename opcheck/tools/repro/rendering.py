"""Writes a scene out as a script. This runs in the backend's process, which knows its kernels."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from opcheck.backends.base import Backend
from opcheck.core.call import Call
from opcheck.core.case import ACCUMULATE, REPEAT, SECOND, WRITE
from opcheck.core.operand import CSR, ROWS
from opcheck.core.steps import Seed
from opcheck.tools.repro.kernels import BACKEND, Kernels, slot
from opcheck.tools.repro.libraries import PARTS, is_a, library_of
from opcheck.tools.repro.source import Source, indented, quoted
from opcheck.tools.repro.spec import MARK, OTHER, NoScript, Scene, Test
from opcheck.tools.repro.syntax import module_named

_OWN_NAMES = """
    DATA DEVICE HERE LEARNING OUTPUTS TOGGLES backend backward inputs kernel other_inputs
    other_kernel interrupted t found before complaints held
""".split()  # noqa: SIM905
_MODES = {
    WRITE: "second_of_two_backward_passes",
    ACCUMULATE: "twice_into_filled_gradients",
    REPEAT: "three_calls_that_add_up",
    SECOND: "second_derivatives",
}
_LAYOUTS = {CSR: "sparse_csr", ROWS: "sparse_coo"}
_REPEATS = 50
_OURS = "OPCHECK_"


class Draft(NamedTuple):
    """has_strides: the data is each tensor's whole memory, and not just its elements."""

    text: str
    has_strides: bool


def drafts(scene: Scene, folder: Path, backend: Backend) -> list[Draft]:
    """The plainest first. folder: where the script is to lie."""
    has_hooks = any(_overrides(backend, hook) for hook in ("setup", "switched", "compile"))
    is_shipped = type(backend).__module__.startswith("opcheck.")
    ways = [False] if is_shipped else [True] if has_hooks else [False, True]
    with ExitStack() as restore:
        restore.callback(_restore, dict(os.environ))
        for name, value in scene.call.setting.items():
            if value is not None:
                os.environ[name] = value
                restore.enter_context(backend.switched(name, value))
        return list(dict.fromkeys(_Script(scene, folder, backend, way).draft() for way in ways))


def _restore(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def _overrides(backend: Backend, method: str) -> bool:
    owner = next(kind for kind in type(backend).__mro__ if method in vars(kind))
    return not owner.__module__.startswith("opcheck.")


class _Script:
    def __init__(self, scene: Scene, folder: Path, backend: Backend, through_class: bool) -> None:
        self._scene, self._call, self._folder, self._backend = scene, scene.call, folder, backend
        self._library = library_of(backend)
        own = PARTS + self._library.parts[0]
        linked = {name: (own, name) for name in ("values", "memory", "differentiated")}
        by_hand = getattr(backend, "backward", {})
        self._is_by_hand = self._call.op.name in by_hand and not self._call.identity
        if self._is_by_hand:
            linked["differentiated"] = PARTS + "on_arrays", "by_hand"
        self._source = Source(_OWN_NAMES, linked)
        self._kernels = Kernels(self._library, self._source, through_class)

    def draft(self) -> Draft:
        scene, source, call = self._scene, self._source, self._call
        functions = [*self._functions("", call)]
        if call.others:
            functions += self._functions("other_", call.others["other"])
        if self._is_by_hand and scene.runs_backward:
            body = indented(self._kernels.backward_body(call))
            functions.append(f"def backward(t, upstream, output):\n{body}")
        main, settings = "\n".join(self._main()), [*self._settings()]
        sections = [self._opening(), "\n".join(settings), *functions, *source.definitions]
        return Draft("\n\n\n".join([*sections, main]) + "\n", self._library.has_strides)

    def _part(self, name: str) -> str:
        modules = (PARTS + module for module in self._library.parts)
        for module in modules:
            if hasattr(module_named(module).bindings.get(name), "body"):
                return self._source.copied(module, name)
        raise NoScript("its library cannot do that in a script. Report the rerun command instead")

    def _opening(self) -> str:
        """The variables come before the imports, since libraries read them as they load."""
        scene, source = self._scene, self._source
        source.imported("os"), source.imported("pathlib", "Path"), source.imported("sys")
        early = [
            line
            for line in source.imports
            if line.split()[1].split(".")[0] in sys.stdlib_module_names
        ]
        late = [line for line in source.imports if line not in early]
        comments = [f"# {quoted(line)[1:-1]}".rstrip() for line in scene.summary.splitlines()]
        lines = ["HERE = Path(__file__).resolve().parent"]
        own = {name: os.environ[name] for name in self._library.variables if name in os.environ}
        for name, value in {**scene.variables, **own}.items():
            lines.append(f"os.environ[{quoted(name)}] = {quoted(value)}")
        is_shipped = type(self._backend).__module__.startswith("opcheck.")
        toggles = {
            name: value
            for name, value in self._call.setting.items()
            if value is not None and not (is_shipped and name.startswith(_OURS))
        }
        if toggles or self._switches:
            only = " if sys.argv[1:] else {}  # for the second process" * (
                scene.course == "toggled"
            )
            lines += [f"TOGGLES = {source.of(toggles)}{only}", "os.environ.update(TOGGLES)"]
        for folder in source.folders:
            is_near = len(os.path.commonpath([folder, self._folder])) > 1
            path = os.path.relpath(folder, self._folder) if is_near else str(folder)
            place = "HERE" if path == "." else f"HERE / {quoted(path)}"
            lines.append(f"sys.path.insert(0, str({place}))")
        if not source.folders:
            lines.pop(0)
        blocks = [[MARK, *comments], _sorted(early), lines, _sorted(late)]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    @property
    def _switches(self) -> bool:
        """Whether the user's class has flags of its own behind the setting."""
        return _overrides(self._backend, "switched") and any(self._call.setting.values())

    def _settings(self) -> Iterator[str]:
        scene, source, call = self._scene, self._source, self._call
        numpy = source.imported("numpy", alias="np")
        yield f'DATA = dict({numpy}.load(Path(__file__).with_suffix(".npz")))'
        yield f"OUTPUTS = {source.of(scene.outputs)}"
        if "LEARNING" in source.declared:
            learning = [name for name, buffer in call.buffers.items() if buffer.requires_grad]
            yield f"LEARNING = {source.of(learning)}"
        kernel = None if call.graph else self._kernels.own(call)
        with kernel.settings() if is_a(kernel, "Variant") else ExitStack():  # type: ignore[union-attr]
            yield from self._library.flags(source, call)
        if scene.may_crash:
            yield f"{source.imported('faulthandler')}.enable()"

    def _functions(self, prefix: str, call: Call) -> Iterator[str]:
        source, library, stored = self._source, self._library, OTHER if prefix else ""
        tensors = [
            f"{quoted(name)}: {library.tensor(source, stored + name, buffer)},"
            for name, buffer in self._scene.buffers(call).items()
        ]
        yield f"def {prefix}inputs():\n" + indented(
            "\n".join(["return {", *map(indented, tensors), "}"])
        )
        function = f"def {prefix}kernel(t):\n{indented(self._kernels.body(call))}"
        compiler = library.compiler(source)
        yield f"@{compiler}\n{function}" if compiler else function

    def _main(self) -> list[str]:
        scene, source, call = self._scene, self._source, self._call
        lines = [self._kernels.loading()] if self._kernels.needs_class else []
        if self._switches:
            lines.append(f"held = [{BACKEND}.switched(*pair) for pair in TOGGLES.items()]")
            lines.append("for flags in held:\n    flags.__enter__()")
        if _overrides(self._backend, "compile"):
            for prefix, own in {"": call, "other_": call.others.get("other")}.items():
                arguments = (
                    own and f"{BACKEND}.compile, {prefix}kernel, {source.of([*own.buffers])}"
                )
                lines += [f"{prefix}kernel = {self._part('compiled_by')}({arguments})"] * bool(own)
        if scene.timeout:
            watch = f"{source.imported('faulthandler')}.dump_traceback_later"
            lines.append(f"{watch}({scene.timeout!r}, exit=True)  # it ends a hang")
        return [*lines, *self._course()]

    def _course(self) -> Iterator[str]:
        scene, finish = self._scene, self._part("finish")
        if scene.course == "raises":
            yield f"try:\n    kernel(inputs())\nexcept Exception:\n    {finish}()"
            yield f'{finish}("forward: the call is invalid, and raised no error")'
        elif names := [test.tensor for test in scene.tests if test.kind == "bits"]:
            yield from self._compared_runs(self._source.of(names))
        else:
            yield from self._seeding()
            yield from self._single_run()
            tests = list(map(self._test, scene.tests))
            several = "\n" + "".join(f"    {test},\n" for test in tests)
            yield f"{finish}({several if tests[1:] else ''.join(tests)})"

    def _run(self, prefix: str = "", kernel: str = "", tensors: str = "") -> str:
        mode = _MODES.get(self._call.mode, "forward_and_backward")
        function = self._part(mode if self._scene.runs_backward else "forward")
        return f"{function}({kernel or prefix + 'kernel'}, {tensors or prefix + 'inputs()'})"

    def _seeding(self) -> list[str]:
        seed = next((step.number for step in self._call.steps if isinstance(step, Seed)), None)
        return [] if seed is None else [self._library.seeding(self._source, seed)]

    def _compared_runs(self, names: str) -> Iterator[str]:
        course = self._scene.course
        snapshot, different, finish = map(self._part, ("snapshot", "different", "finish"))
        yield from self._seeding()
        yield f"found = {self._run()}"
        yield f"before = {snapshot}(found, {names})"
        if course == "held":
            yield from (self._run(), self._run("other_"))
            yield f'{finish}(*{different}(before, {snapshot}(found, {names}), "after later calls"))'
        elif course == "repeats":
            again = [*self._seeding(), f"found = {snapshot}({self._run()}, {names})"]
            again += [f'if complaints := {different}(before, found, "from run to run"):']
            again += [indented(f"{finish}(*complaints)")]
            yield from (f"for _ in range({_REPEATS}):", *map(indented, again), f"{finish}()")
        else:
            when = quoted("under the toggles" if course == "toggled" else "between processes")
            yield f"found = {self._part('from_another_process')}(before)"
            yield f"{finish}(*{different}(before, found, {when}))"

    def _single_run(self) -> Iterator[str]:
        scene, poison = self._scene, self._call.poison
        if scene.course == "after":
            refilled = self._part("refilled")
            yield from ("t = other_inputs()", self._run("other_", tensors="t"))
            yield f"t = {{name: {refilled}(t.get(name), x) for name, x in inputs().items()}}"
            yield f"found = {self._run(tensors='t')}"
        elif scene.course == "interleaved":
            body = ["outputs = kernel(t)", self._run("other_"), "return outputs"]
            yield from ("def interrupted(t):", *map(indented, body), "", "")
            yield f"found = {self._run(kernel='interrupted')}"
        elif poison is not None and self._library.has_strides:
            yield f"with {self._part('poisoned')}({poison:#x}):\n    found = {self._run()}"
        else:
            yield f"found = {self._run()}"
        if scene.may_crash:
            yield from self._library.waiting(self._source)

    def _test(self, test: Test) -> str:
        source, name = self._source, quoted(test.tensor)
        details = "".join(f", {source.of(detail)}" for detail in test.details)
        if test.kind == "storage":
            layout = _LAYOUTS.get(str(test.details[0]), "strided")
            details = f", {source.imported('torch')}.{layout}"
        if test.kind == "logits":
            log_probs = slot(test.tensor.partition(".")[2]).replace("t[", "found[", 1)
            details += f", lambda g: {self._part('as_for_logits')}(g, {log_probs})"
        helpers = {"overall": "wrong_overall", "storage": "wrong_storage", "written": "written"}
        return f"{self._part(helpers.get(test.kind, 'wrong_values'))}({name}, found{details})"


def _sorted(imports: list[str]) -> list[str]:
    return sorted(imports, key=lambda line: (line.startswith("from"), line))

"""Rules on what the optional methods return."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from opcheck.backends import ArrayBackend
from opcheck.backends.declarations import is_list_of
from opcheck.core.errors import UsageError
from opcheck.core.precision import Precision
from opcheck.core.toggles import Toggle, index_toggles
from opcheck.reference.ops import OPS
from opcheck.tools.selftest.candidate import Candidate, NotTried, name_type


def start_backend(candidate: Candidate) -> Iterator[str]:
    if not candidate.is_initialised:
        raise NotTried("it does not start")
    reason: object = candidate.backend.missing()
    if not isinstance(reason, str | None):
        yield _complain("missing", reason, "the reason as text, or None if it can run")
    elif reason:
        yield f"it cannot run here: {reason}"
    if not reason:
        candidate.backend.setup()
        candidate.is_ready = True


def check_environment(candidate: Candidate) -> Iterator[str]:
    facts: object = candidate.require_ready().environment()
    if not isinstance(facts, Mapping):
        yield _complain("environment", facts, 'a dict such as {"acme": "1.2", "device": "A1"}')


def check_precision(candidate: Candidate) -> Iterator[str]:
    backend = candidate.require_ready()
    for spec in (op.spec for op in candidate.ops.values()):
        for dtype in spec.dtypes:
            declared: object = backend.precision(spec, dtype)
            if not isinstance(declared, Precision):
                wanted = f"an opcheck.Precision, for {spec.name} in {dtype} too"
                yield _complain("precision", declared, wanted)
                return


def check_card(candidate: Candidate) -> Iterator[str]:
    name: object = candidate.require_ready().card()
    if not (isinstance(name, str) and name):
        yield _complain("card", name, "text that names the device")


def check_captures(candidate: Candidate) -> Iterator[str]:
    values = candidate.require_ready().captures()
    if not (values is None or is_list_of(values, str)):
        yield _complain("captures", values, "a list of texts")


def check_toggles(candidate: Candidate) -> Iterator[str]:
    backend = candidate.require_ready()
    common = backend.common_toggles()
    if not is_list_of(common, Toggle):
        yield _complain("common_toggles", common, "a list of opcheck.Toggle")
        common = ()
    try:
        own = backend.toggles if is_list_of(backend.toggles, Toggle) else ()
        declared = index_toggles([*common, *own])
    except UsageError as error:
        yield str(error)
        return
    for toggle in declared.values():
        state: object = backend.toggle_state(toggle.name)
        if not isinstance(state, str | None):
            yield _complain("toggle_state", state, "text, or None")
            break
    for toggle in declared.values():
        context: object = backend.switched(toggle.name, str(toggle.values[0]))
        if not isinstance(context, AbstractContextManager):
            yield _complain("switched", context, f"a context manager, for {toggle.name} too")
            break


def check_scope(candidate: Candidate) -> Iterator[str]:
    if isinstance(candidate.backend, ArrayBackend) and candidate.require_ready():
        context: object = candidate.backend.scope(OPS["add"].spec, {"float32"})
        if not isinstance(context, AbstractContextManager):
            wanted = "a context manager. A generator needs @contextmanager"
            yield _complain("scope", context, wanted)


def _complain(method: str, returned: object, wanted: str) -> str:
    return f"`{method}` returned {name_type(returned)}. Return {wanted}"

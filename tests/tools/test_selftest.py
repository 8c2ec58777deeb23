"""`opcheck doctor -b`: each rule finds its planted mistake, and leaves sound classes alone."""

import sys
import textwrap

import pytest

from opcheck.backends.discovery import SHIPPED
from opcheck.backends.torch import flags
from opcheck.tools.selftest import rules
from opcheck.tools.selftest.rules import run_self_test
from tests.support.known_issues import ENTRY
from tests.support.manual import find_program

HEAD = """
import ctypes, functools, os, time
import numpy as np
from opcheck import Precision, Toggle
from opcheck.backends import ArrayBackend, Backend, NumpyBackend

def dropping(draw):
    return lambda x, p=0.5, training=True: np.where(draw(x.shape) < p, 0 * x, x)

def supplying(function):
    return functools.wraps(function)(lambda *args: function(*args, stream=0))

def declining(array):
    if array.dtype.itemsize == 8:
        raise NotImplementedError
    return array.copy()

class Linear(NumpyBackend):
    '''It differentiates linear functions of each element, by probing them.'''
    is_probing = False
    def detached(self, x):
        return 0 * x if self.is_probing else x
    def vjp(self, function, inputs):
        def slopes(place):
            return function(*(0 * x + (i == place) for i, x in enumerate(inputs)))
        self.is_probing = True
        rows = [slopes(place) for place in range(len(inputs))]
        self.is_probing = False
        pull = lambda gs: [sum(g * s for g, s in zip(gs, row) if g is not None) for row in rows]
        return function(*inputs), self.spoilt(pull)
    def spoilt(self, pull):
        return pull

class Opaque:
    def __init__(self, array):
        self.array, self.shape = array.copy(), array.shape

class Boxed(ArrayBackend):
    upload = staticmethod(Opaque)
    download = lambda self, x: x.array.copy()
    is_tensor = lambda self, x: isinstance(x, Opaque)
"""
VIEW = "def view(self, memory, shape, strides, offset): return "
# The class's lines, the rule that they break, words of its message, and the base if it is another.
MISTAKES = [
    ("name = 'a b'", "members", "needs a `name`"),
    ("name = 'cupy'", "members", "its own name"),
    ("device = 'cuda'", "members", "`device` is ignored"),
    ("device = 'gpu'", "setup", "not a PyTorch device", "TorchBackend"),
    ("extensions = 'no'", "members", "True or False"),
    ("ops = [abs]", "members", "must be a dict"),
    ("ops = {'neg': 3}", "members", "must be a function"),
    ("toggles = ['FAST']", "members", "list of opcheck.Toggle"),
    ("nondeterministic = 'neg'", "members", "list of ops' names"),
    ("known_issues = ['a.toml']", "members", "path of one file"),
    ("def __init__(self, size): pass", "class", "made with no arguments"),
    ("def __init__(self): raise OSError('no card')", "class", "OSError: no card"),
    ("upload = download = None", "class", "lacks `is_tensor`", "ArrayBackend"),
    ("pass", "class", "Derive it from", "Backend"),
    ("known_issue = 'a.toml'", "spelling", "Rename it to `known_issues`"),
    ("nondeterminstic = ['neg']", "spelling", "Rename it to `nondeterministic`"),
    ("def set_up(self): pass", "spelling", "Rename it to `setup`"),
    ("def __init__(self): self.toggle = []", "spelling", "Rename it to `toggles`"),
    ("backward = {'neg': abs}", "spelling", "only an ArrayBackend", "TorchBackend"),
    ("kernels = {'neg': abs}", "methods", "Kernels belong in `ops`"),
    ("def precision(self, op): pass", "methods", "def precision(self, op, dtype)"),
    ("def seed(): pass", "methods", "def seed(self, number)"),
    ("@property\ndef card(self): return 'a'", "methods", "must be a method"),
    ("ops = {}", "ops", "it has no ops"),
    ("ops = {'sofmax': abs}", "ops", "Nearest: softmax"),
    ("nondeterministic = ['index_ad']", "ops", "Nearest: index_add"),
    ("ops = {'neg': {'fast': abs}}\nnondeterministic = ['neg/fst']", "ops", "Nearest: neg/fast"),
    ("missing_dtypes = {'ctc_los': ['float16']}", "ops", "Nearest: ctc_loss"),
    ("ops = {'softmax': lambda x: x}", "signatures", "does not fit softmax(input, dim)"),
    ("ops = {'neg': {'a': abs, 'b': lambda self, x: x}}", "signatures", "ops['neg']['b']"),
    ("ops = {'leaky_relu': lambda x: x}", "signatures", "negative_slope"),
    ("backward = {'nag': abs}", "backward", "Rename it to 'neg'"),
    ("backward = {'relu': abs}", "backward", "Add its kernel"),
    ("backward = {'neg': None}", "backward", "must be one function"),
    ("def backward(self, grad, x): pass", "backward", "must be a dict"),
    ("backward = {'neg': lambda grad: grad}", "backward's signatures", "upstream gradient"),
    ("known_issues = 'absent.toml'", "known issues", "folder of the class's file"),
    ("known_issues = __file__", "known issues", "mine.py"),
    ("known_issues = 'known.toml'", "known issues", "needs the version of acme"),
    ("def missing(self): return False", "setup", "`missing` returned bool"),
    ("def missing(self): return 'no card'", "setup", "cannot run here: no card"),
    ("def setup(self): raise SystemExit(3)", "setup", "SystemExit: 3"),
    ("def environment(self): return '1.0'", "environment", "returned str"),
    ("def precision(self, op, dtype): return dtype < 'i' and Precision()", "precision", "int64"),
    ("def card(self): return 0", "card", "returned int"),
    ("def captures(self): return True", "captures", "returned bool"),
    ("def common_toggles(self): return ['A']", "toggles", "`common_toggles` returned"),
    ("toggles = [Toggle(f'A{i}') for i in range(40)]", "toggles", "over the limit"),
    ("toggles = [Toggle('A')]\ndef switched(self, *_): pass", "toggles", "context manager"),
    ("toggles = [Toggle('A')]\ndef toggle_state(self, _): return 1", "toggles", "returned int"),
    ("def scope(self, op, dtypes): yield", "scope", "@contextmanager"),
    (
        "def upload(self, x): return x.astype('f4' if x.dtype == 'f8' else x.dtype)",
        "upload and download",
        "in float64, float32 came back",
    ),
    (
        "def upload(self, x): return x.astype('f8').astype(x.dtype) if x.dtype == 'i8' else +x",
        "upload and download",
        "in int64, other bits",
    ),
    ("def upload(self, x): return np.array(x + x.dtype.type(0))", "upload and download", "bits"),
    (
        "def upload(self, x): return np.array(memoryview(x))",
        "upload and download",
        "in bfloat16, it raised",
    ),
    ("def upload(self, x): return np.array(x, ndmin=1)", "upload and download", "the shape ()"),
    (
        "def download(self, x): return x.max() * 0 + x if x.ndim > 1 else np.array(x)",
        "upload and download",
        "(2, 0, 3), it raised",
    ),
    ("def download(self, x): return x.tolist()", "upload and download", "no NumPy array"),
    ("def upload_state(self, x): return x[::-1]", "upload and download", "`upload_state`"),
    ("def upload(self, x): return x", "copies", "`upload` shares"),
    ("def download(self, x): return np.asarray(x)", "copies", "`download` shares"),
    ("def is_tensor(self, x): return False", "is_tensor", "is false for"),
    ("def is_tensor(self, x): return x is not None", "is_tensor", "is true for int"),
    (VIEW + "super().view(memory, shape, strides, 0)", "view", "for offset"),
    (VIEW + "np.lib.stride_tricks.as_strided(memory[offset:], shape, strides)", "view", "bytes"),
    (VIEW + "memory[offset:].reshape(shape)", "view", "transposed"),
    (VIEW + "super().view(memory, shape, strides, offset).copy()", "view", "gives a copy"),
    (VIEW + "Opaque(np.zeros(shape))", "view", "wrong elements", "Boxed"),
    (
        VIEW + "Opaque(NumpyBackend().view(memory.array, shape, strides, offset))",
        "view",
        "x[...] = y",
        "Boxed",
    ),
    ("backward = {'neg': lambda grad, x: x}", "vjp", "lacks. Add `__add__`", "Boxed"),
    ("def vjp(self, f, inputs): return f(*inputs)", "vjp", "Return (outputs, pull)"),
    ("def vjp(self, f, xs): return xs, super().vjp(f, xs)[1]", "vjp", "other outputs", "Linear"),
    ("def spoilt(self, pull): return lambda gs: pull(gs)[::-1]", "vjp", "is wrong", "Linear"),
    (
        "def spoilt(self, pull): return lambda gs, once=[pull]: once.pop()(gs)",
        "vjp",
        "called again",
        "Linear",
    ),
    (
        "def spoilt(self, pull): return lambda gs: pull([+g for g in gs])",
        "vjp",
        "integer output",
        "Linear",
    ),
    ("def detached(self, x): return x", "vjp", "flow through `detached`", "Linear"),
    ("def detached(self, x): return 0 * x", "vjp", "changes the values", "Linear"),
    ("def compile(self, program): pass", "compile", "not callable"),
    ("def compile(self, p): return lambda *xs: p(*xs[::-1])", "compile", "it changed output"),
    ("def compile(self, p): return lambda *xs: p(*xs)[0]", "compile", "the same list"),
    ("def compile(self, p): return lambda *xs: p(*xs) * 2", "compile", "gave 2 tensors for 1"),
    (
        "def compile(self, p): return lambda *xs, seen={}: seen.setdefault(0, p(*xs))",
        "compile",
        "on other data",
    ),
    (
        "def compile(self, p): return lambda *xs: [y.reshape(2, 3) for y in p(*xs)]",
        "compile",
        "on another shape",
    ),
    (
        "def compile(self, p): return lambda x, y: p(x.detach(), y)",
        "compile",
        "it changed grad.input",
        "TorchBackend",
    ),
    ("ops = {'dropout': dropping(np.random.random)}", "seed", "without `seed`", "Boxed"),
    ("ops = {'dropout': dropping(np.random.default_rng().random)}", "seed", "the same `seed`"),
    (
        "ops = {'dropout': dropping(np.random.random)}\ndef seed(self, n): np.random.seed(0)",
        "seed",
        "another `seed`",
    ),
    ("def execute(self, call): super().execute(call)", "execute", "returned None"),
]
SOUND = [
    ("pass", "NumpyBackend"),
    ("pass", "Linear"),
    ("pass", "Boxed"),
    ("upload = staticmethod(declining)", "NumpyBackend"),
    ("def compile(self, program): return lambda *xs: program(*xs)", "Linear"),
    ("def compile(self, program): return lambda *xs: program(*xs)", "TorchBackend"),
    ("ops = {'dropout': dropping(np.random.random)}", "NumpyBackend"),
    (
        "ops = {'neg': supplying(lambda x, *, stream: -x), 'mul': lambda a, b: a}",
        "NumpyBackend",
    ),
    ("backward = {'neg': lambda grad, x, output: -grad}", "NumpyBackend"),
    ("op = 'mine'\ncards = 2\ndef setup(self): print(self.cards)", "NumpyBackend"),
]


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(flags, "set_strict", lambda: None)  # other tests share this process
    (tmp_path / "known.toml").write_text(ENTRY + 'versions = { acme = "<2" }\n', encoding="utf-8")

    def write(body, base="NumpyBackend", usual="name, ops = 'mine', {'neg': lambda x: -x}"):
        lines = textwrap.indent(f"{usual}\n{body}", "    ")
        slow = "from opcheck.backends.torch import TorchBackend" * (base == "TorchBackend")
        (tmp_path / "mine.py").write_text(f"{HEAD}{slow}\nclass Mine({base}):\n{lines}\n")
        return f"{tmp_path / 'mine.py'}:Mine"

    return write


def told(source):
    return [event for event in rules.apply_rules(source) if event.kind not in ("began", "finished")]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[2])
def test_a_planted_mistake_is_named(written, mistake):
    body, rule, words, *base = mistake
    events = told(written(body, *base))
    assert any(e[:2] == ("problem", rule) and words in e.text for e in events), events


def test_every_rule_has_a_planted_mistake():
    assert {mistake[1] for mistake in MISTAKES} == set(rules.RULES)


@pytest.mark.parametrize(("body", "base"), SOUND)
def test_a_sound_class_has_no_problem(written, body, base):
    assert told(written(body, base)) == []


def test_all_problems_come_at_once_even_past_a_crash_and_a_hang(command, written):
    body = (
        "name, op = 'a b', {'neg': abs}\n"
        "def environment(self): ctypes.string_at(0)\n"
        "def card(self): ctypes.PyDLL(None).sleep(600)\n"
        "def upload(self, x): return x"
    )
    run = command("opcheck", "doctor", "-b", written(body, usual=""), "--timeout", 2)
    assert (run.status, "Mine: 6 problems" in run.output) == (1, True), run.output
    for words in (
        "needs a `name`",
        "Rename it to `ops`",
        "it has no ops",
        "environment: the process died: Segmentation fault",
        "card: it hung for 2 s",
        "`upload` shares",
    ):
        assert words in run.output


def test_a_death_in_setup_leaves_the_rules_that_need_no_device(written):
    events = run_self_test(written("ops = {'nag': abs}\ndef setup(self): os._exit(4)"), [], 60)
    problems = [event for event in events if event.kind == "problem"]
    assert [event.rule for event in problems] == ["setup", "ops"]
    assert "status 4" in problems[0].text
    assert ("not tried", "view", "it does not start") in events


def test_a_file_that_does_not_load_is_a_problem_and_a_wrong_class_is_bad_usage(written):
    [event] = told(written("1 / 0"))
    assert event[:2] == ("problem", "import")
    assert event.text.startswith("ZeroDivisionError")
    [event] = told(written("pass").replace(":Mine", ":Min"))
    assert (event.kind, "Linear, Boxed, Mine" in event.text) == ("bad usage", True)


@pytest.mark.parametrize(
    ("arguments", "words"), [("-b torch-gpu", "Nearest: torch-cpu"), ("--timeout 3", "go with")]
)
def test_bad_usage_exits_2(command, arguments, words):
    run = command("opcheck", "doctor", *arguments.split())
    assert (run.status, words in run.output) == (2, True)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_backend_declares_nothing_wrong(name):
    """In this process, so without the rules that start it."""
    events = rules.apply_rules(name, left_out=[rules.START])
    assert [event for event in events if event.kind == "problem"] == []


@pytest.mark.parametrize("name", ["Acme", "Host", "Mine"])
def test_the_manuals_backends_are_sound(written, tmp_path, name):
    (tmp_path / "page.py").write_text(find_program("backends", f"class {name}("))
    assert told(f"{tmp_path / 'page.py'}:{name}") == []

"""Known issues: the file, what an entry covers, and the entries that ship."""

import ast
import re
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.checks import CHECKS
from opcheck.core.files.editable import MAX_BYTES
from opcheck.core.known.file import load_issues
from opcheck.reference.ops import OPS
from opcheck.runner.catalogue import load_catalogue
from tests.support.known_issues import ENTRY

NEWER = ENTRY.replace("format = 1", "format = 2")
SHIPPED_FILE = Path(str(files("opcheck.backends.torch") / "known.toml"))
SHIPPED = load_issues(SHIPPED_FILE, load_catalogue(), CHECKS)


@pytest.fixture
def options(tmp_path):
    def write(text=ENTRY):
        (tmp_path / "known.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {"known": tmp_path / "known.toml", "dtypes": "float32", "level": "quick"}

    return write


def slightly_off(x):
    return x * -0.99


def test_covered_cases_still_run_and_are_marked(options):
    results = opcheck.check("neg", slightly_off, **options())
    assert {(r.status, r.known) for r in results} == {("fail", "scaled"), ("pass", None)}


@pytest.mark.parametrize(
    "kernel", [lambda x: x * -0.9, lambda x: slightly_off(x).double(), lambda x: x * torch.nan]
)
def test_a_larger_error_or_another_symptom_fails(options, kernel, failure_of):
    assert any(result.fails() for result in failure_of("neg", kernel, **options()).results)


@pytest.mark.parametrize(
    "change",
    [
        ('"output", "grad.*"', '"output"'),
        ('["float32"]', '["float16"]'),
        ("ceiling", 'cases = "*cols=19*"\nceiling'),
        ("ceiling", 'versions = { torch = "<2" }\nceiling'),
        ("ceiling", 'backends = "acme"\nceiling'),
        ("ceiling", 'kernels = "fused"\nceiling'),
        ("ceiling", 'checks = "second"\nceiling'),
        ("ceiling", 'device = "*H100*"\nceiling'),
    ],
)
def test_an_entry_covers_only_what_it_names(options, change, failure_of):
    failure = failure_of("neg", slightly_off, **options(ENTRY.replace(*change)))
    assert any(result.fails() for result in failure.results)


def test_an_entry_that_no_longer_matches_fails(options, failure_of):
    assert "scaled no longer occurs" in str(failure_of("neg", torch.neg, **options()))


def test_an_entry_is_not_stale_in_a_run_too_narrow_to_tell(options):
    assert opcheck.check("abs", torch.abs, **options())
    assert opcheck.check("neg", torch.neg, checks="parity", **options(ENTRY + 'checks = "second"'))
    assert opcheck.check("neg", torch.neg, where="*cols=19", **options())
    assert opcheck.check("neg", torch.neg, **options(ENTRY + 'level = "standard"\n'))
    assert opcheck.check(
        "neg", torch.neg, **options(ENTRY.replace('"float32"', '"float32", "float16"'))
    )


@pytest.mark.parametrize(
    "data",
    [
        ENTRY.encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace("\n", "\r\n").encode(),
        ENTRY.replace("\n", "\r").encode(),
        ENTRY.replace('["neg"]', '"neg"').rstrip().encode(),
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(options, data):
    plain = load_issues(options()["known"], OPS, CHECKS)
    assert load_issues(options(data)["known"], OPS, CHECKS) == plain != []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY.replace("ceiling", "celing"), "issue 1: unknown key 'celing'. Nearest: ceiling"),
        (ENTRY.replace("ceiling = 0.03", ""), "add a ceiling"),
        (ENTRY.replace("0.03", "inf"), "finite number"),
        (ENTRY.replace("0.03", '"0.02"'), "without quotes"),
        (ENTRY.replace("neg", "nag"), "Nearest: neg"),
        (ENTRY.replace("float32", "float23"), "Nearest: float32"),
        (ENTRY.replace('["value"]', "[]"), "at least one"),
        (ENTRY.replace('"value"', '"values"'), "Nearest: value"),
        (ENTRY + 'checks = "secnd"', "Nearest: second"),
        (ENTRY + "garbage = true", "garbage needs format 2"),
        (NEWER + "garbage = true", "name the cases that give it"),
        (NEWER + 'garbage = true\ncases = ["rows=1", "**"]', "name the cases that give it"),
        (NEWER + 'garbage = "yes"', "true or false"),
        (NEWER + 'precision = "bfloat16"', "write precision as in"),
        (NEWER + 'precision = { acumulator = "tested" }', "Nearest: accumulator"),
        (NEWER + 'precision = { accumulator = "bf16" }', "unknown accumulator type 'bf16'"),
        (NEWER + 'precision = { flush_to_zero = "tested" }', "true or false"),
        (NEWER + "wrong_share = 1.5", "at most 1"),
        (NEWER + "wrong_elements = 1.5", "a whole number"),
        (ENTRY.replace("0.03", "0x" + "f" * 5000), "finite number"),
        (ENTRY + f'cases = "{"[" * 1001}"', "over 1,000 characters"),
        (ENTRY.replace("reason", "#"), "add reason"),
        (ENTRY.replace("scaled", "two words"), "write the name"),
        (ENTRY + "versions = { torch = 2.11 }", "write versions as in"),
        (ENTRY + ENTRY.partition("\n")[2], "issue 2: the name 'scaled' is taken"),
        (ENTRY.replace("[[issue]]", "[issue]"), "double brackets"),
        (ENTRY.replace("[[issue]]", "[[issues]]"), "Nearest: issue"),
        (ENTRY.replace("format = 1", "format = 3"), "Upgrade opcheck"),
        (ENTRY.replace("format = 1", ""), "format = 2"),
        (ENTRY.replace('"scaled"', "scaled"), "line 4"),
        (ENTRY.encode("cp1252"), "Save it as UTF-8"),
        ("a = " + "[" * 100_000, "nested"),
        ("#" * (MAX_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_cause(options, text, words):
    with pytest.raises(opcheck.UsageError, match=re.escape(words)):
        load_issues(options(text)["known"], OPS, CHECKS)


def test_shipped_entries_never_apply_to_a_users_function(failure_of):
    def accumulating_in_bfloat16(x, shape, weight=None, bias=None, eps=1e-5):
        y = F.layer_norm(x, shape, weight, None, eps)
        return y if bias is None else torch.stack([row + bias for row in y])

    failure = failure_of(
        "layer_norm", accumulating_in_bfloat16, dtypes="bfloat16", where="*rows=1025,cols=3"
    )
    assert [(result.status, result.known) for result in failure.results] == [("fail", None)]


def test_every_shipped_entry_has_a_script_that_needs_no_opcheck():
    issues = SHIPPED + load_issues(
        SHIPPED_FILE.with_stem("known_compiled"), load_catalogue(), CHECKS
    )
    scripts = {SHIPPED_FILE.parent / issue.script for issue in issues}
    assert scripts == set((SHIPPED_FILE.parent / "proofs").glob("*.py"))
    assert all(issue.versions for issue in issues)
    for script in scripts:
        tree = ast.parse(script.read_text())
        imported = {
            a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names
        }
        assert imported <= {"copy", "math", "os", "torch", "torch.nn.functional"}
        assert "opcheck" not in script.read_text()
        assert isinstance(tree.body[-1], ast.Assert)

"""`opcheck expect`."""

import tomllib

import pytest

from opcheck.reference.ops import OPS
from tests.support.results import result

EDITED = """\
# Ours.
format = 1

# The activations

# Waiting for the new compiler.
[[issue]] # since May
name = "tanh"
ops = ['tanh']
dtypes = ["float16", "float32"]  # both
symptoms = "value"
ceiling = 0.1
reason = '''It says
[[issue]]
# here'''
# Ask the vendor.

# Gone with its entry.
[[issue]]
name = "gone"
ops = ["neg"]
dtypes = ["float32"]
symptoms = ["crash"]
reason = "é"

# Not run.

[[issue]]
name = "elsewhere"
ops = ["exp"]
symptoms = ["crash"]
reason = "x"
[issue.versions]
lib = ">=1"

# The end.
"""
NOW = [result("fail", "tanh"), result(op="tanh", dtype="float16"), result()]


def entries(folder):
    text = (folder / "opcheck-known.toml").read_text("utf-8")
    return {entry["name"]: entry for entry in tomllib.loads(text).get("issue", [])}


@pytest.mark.long
def test_thirty_broken_ops_are_green_on_day_one_and_the_list_only_shrinks(
    command, numpy_backend, tmp_path
):
    names = [name for name, op in OPS.items() if op.spec.family == "pointwise" and name != "neg"][
        :30
    ]
    selection = [*(f"--op={name}" for name in (*names, "neg")), "--dtype=float32", "--check=parity"]

    def run(mended):
        broken = f"dict.fromkeys({names}, lambda x: x * 0 + 0.3) | {{'neg': np.negative}}"
        backend = numpy_backend(f"{broken} | {mended}", "forward_only = ['*']\n")
        return command("opcheck", "run", "-b", backend, *selection, "-n", 0)

    raising = "{'sin': lambda x: np.sin(x) + 0 // x.size}"
    assert run(raising).status == 1
    assert command("opcheck", "expect").status == 0
    first = list(entries(tmp_path))
    assert ({name.split("-")[1] for name in first}, first) == (set(names), sorted(first))
    assert run(raising).status == 0

    changed = run("{'sin': np.sin, 'neg': np.abs}")
    assert (changed.status, "own-sin-exception no longer occurs" in changed.output) == (1, True)
    assert command("opcheck", "expect").status == 1
    assert set(first) - set(entries(tmp_path)) == {"own-sin-exception"}
    assert "own-neg" not in entries(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_comments_and_edits_stay_and_the_file_is_sorted(here, encoding, end, cli, write_results):
    path = here / "opcheck-known.toml"
    path.write_bytes(EDITED.replace("\n", end).encode(encoding))
    status, output = cli("expect", write_results(here / "run", NOW))
    head, tanh, gone, elsewhere, tail = (
        EDITED[EDITED.index(start) : EDITED.index(stop) if stop else None]
        for start, stop in (
            ("# Ours", "# Wait"),
            ("# Wait", "# Gone"),
            ("# Gone", "# Not"),
            ("# Not", "# The end"),
            ("# The end", None),
        )
    )
    wanted = head + elsewhere + tanh.replace('"float16", ', "") + tail
    assert (status, path.read_bytes()) == (0, wanted.replace("\n", end).encode(encoding))
    assert all(line in output for line in gone.splitlines())
    assert (cli("expect", "run")[1].strip(), path.read_bytes().decode(encoding)) == (
        "opcheck-known.toml: 0 added, 0 removed, 0 narrowed",
        wanted.replace("\n", end),
    )


def test_it_grows_only_on_request(here, cli, write_results):
    cli("expect", write_results(here / "run", [result()]))
    write_results(here / "run", [result("fail")])
    assert (cli("expect", "run")[0], entries(here)) == (1, {})
    assert (cli("expect", "run", "--add")[0], list(entries(here))) == (0, ["acme-neg"])
    write_results(here / "run", [result("fail", error=0.5)])
    assert (cli("expect", "run")[0], entries(here)["acme-neg"]["ceiling"]) == (1, 0.02)
    assert (cli("expect", "run", "--add")[0], len(entries(here))) == (0, 2)


def test_an_entry_is_as_narrow_as_the_failures(here, cli, write_results):
    strided = [result("fail", case=f"rows={n},input@stepped", kernel="fast") for n in range(5)]
    few = [result("fail", "abs", "rows=257", check="memory", symptom="out-of-bounds", error=None)]
    plan = {"level": "standard", "kernels": {"acme": {"neg": ["fast"]}}}
    assert cli("expect", write_results(here / "run", strided + few, plan))[0] == 0
    neg, out = entries(here)["acme-neg"], entries(here)["acme-abs-out-of-bounds"]
    assert (neg["cases"], neg["kernels"], neg["level"]) == (
        ["*input@stepped*"],
        ["fast"],
        "standard",
    )
    assert (out["cases"], out["checks"], "ceiling" in out) == (["rows=257"], ["memory"], False)


def test_any_text_and_an_op_of_ones_own_give_a_file_that_loads(here, cli, write_results):
    text = '"""\\ \x7f\x00\udcff\U0001f600\n[[issue]]'
    failure = result("fail", "mine", "a[0]*", tensor="x[1]", text=text)
    assert cli("expect", write_results(here / "run", [failure]))[0] == 0
    assert entries(here)["acme-mine"]["custom"] is True
    assert cli("expect", write_results(here / "run", [result()]))[0] == 0
    assert list(entries(here)) == ["acme-mine"]


def test_only_what_other_files_excuse_is_passed_over(here, cli, write_results):
    results = [result("fail", known="shipped"), result("fail", "abs", known="deleted")]
    cli("expect", write_results(here / "run", results, known_in={"deleted": "opcheck-known.toml"}))
    assert list(entries(here)) == ["acme-abs"]


@pytest.mark.parametrize(
    ("text", "plan", "status"),
    [
        (EDITED, {"sample": 1}, 0),
        (EDITED, {"cases": {"neg:float32": 9}}, 3),
        (EDITED.replace("ceiling", "ceilling"), {}, 2),
        (
            'format = 1\nissue = [{name = "a", ops = "neg", symptoms = "crash", reason = "x"}]',
            {},
            2,
        ),
    ],
)
def test_no_entry_goes_without_evidence(here, text, plan, status, cli, write_results):
    (here / "opcheck-known.toml").write_text(text, "utf-8")
    before = entries(here)
    assert (cli("expect", write_results(here / "run", NOW, plan))[0], entries(here)) == (
        status,
        before,
    )

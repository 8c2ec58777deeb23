"""The commands give the same causes as the calls from Python."""

from pathlib import Path

SAVED = Path(__file__).parents[1] / "saved"
BACKEND = """
from opcheck.backends import NumpyBackend

class Acme(NumpyBackend):
    name, ops = "acme", {"neg": lambda input: input * -1.5}
"""


def test_a_report_of_stored_results_gives_their_causes(here, cli):
    output = cli("report", SAVED / "causes2.jsonl.xz")[1]
    assert "softmax: an intermediate result overflows" in output
    assert "sum: it reads only the first 16 of 19 along axis 1 of input" in output


def test_repro_gives_the_cause_of_its_one_case(here, cli):
    (here / "acme.py").write_text(BACKEND)
    case = "acme:parity:neg:float32:rows=33,cols=7,input@stepped,gradients=off"
    status, output = cli("repro", case, "-b", "acme.py:Acme")
    assert (status, "output is off by a constant factor of 1.5" in output) == (1, True)

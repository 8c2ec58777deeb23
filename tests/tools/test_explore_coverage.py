"""A search is green only if it has judged what it was asked for."""

import pytest

BACKWARD = "backward = {'neg': lambda g, x: -g}\n"
DECLINING = """
def neg(x):
    if x.dtype == np.float16:
        raise NotImplementedError("no float16")
    return -x
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "body", "words"),
    [
        ("--op=neg --dtype=float32", BACKWARD, None),
        ("--op=neg --op=square --dtype=float32", BACKWARD, "not checked on own: square"),
        ("--op=neg --dtype=float32 --dtype=float16", BACKWARD, "on own: neg in float16"),
        ("--op=neg --dtype=float32", "", "grad.input of neg in float32: the backward pass"),
        ("--op=neg --dtype=float32", "forward_only = ['neg']", None),
    ],
)
def test_a_search_fails_on_what_it_did_not_judge(command, numpy_backend, options, body, words):
    source = numpy_backend("{'neg': neg}", body, DECLINING)
    run = command("opcheck", "explore", "-b", source, "--time=5", *options.split())
    assert (run.status, (words or "OK: ") in run.output) == (bool(words), True), run.output

"""The README's Triton kernel passes, and with the README's bug fails as the README shows."""

import re

import pytest

from tests.support.manual import EXAMPLE, README, find_blocks, find_missing_lines

pytestmark = [pytest.mark.gpu("triton"), pytest.mark.long]


@pytest.fixture
def run_example(command, tmp_path):
    def run(source):
        (tmp_path / "example.py").write_text(source, "utf-8")
        return command("example")

    return run


def test_the_kernel_passes(run_example):
    done = run_example(EXAMPLE.read_text("utf-8"))
    assert done.status == 0, done.output


def test_its_bug_gives_the_message(run_example):
    [bug] = re.findall(r"With `(other=.*?)` in the load", README.read_text("utf-8"))
    done = run_example(EXAMPLE.read_text("utf-8").replace('other=-float("inf")', bug))
    shown = dict(find_blocks(README))["text"]
    assert (done.status, find_missing_lines(shown, done.output)) == (1, []), done.output

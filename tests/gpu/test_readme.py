"""The README's Triton kernel passes, and with the README's bug fails as the README shows."""

import pytest

from tests.support.manual import EXAMPLE, README, WRONG_EXAMPLE, find_blocks, find_missing_lines

pytestmark = [pytest.mark.gpu("triton"), pytest.mark.long]


@pytest.fixture
def run_example(command, tmp_path):
    def run(path):
        (tmp_path / "example.py").write_bytes(path.read_bytes())
        return command("example")

    return run


def test_the_kernel_passes(run_example):
    done = run_example(EXAMPLE)
    assert done.status == 0, done.output


def test_its_bug_gives_the_message(run_example):
    done = run_example(WRONG_EXAMPLE)
    shown = dict(find_blocks(README))["text"]
    assert (done.status, find_missing_lines(shown, done.output)) == (1, []), done.output

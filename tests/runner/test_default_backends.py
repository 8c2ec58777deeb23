"""Which backends a run takes when none is named, and what it says of the others."""

from contextlib import ExitStack
from xml.etree import ElementTree

import pytest

from opcheck import UsageError
from opcheck.core.options import Options
from opcheck.runner import handles
from opcheck.runner.child import Refusal
from opcheck.runner.plan import make_plan


@pytest.fixture
def launch(monkeypatch):
    """Gives the chosen backends and the dropped ones, where only the given ones can run."""

    def run(usable):
        class Pool:
            def __init__(self, source, *_):
                self.primary, self.source = self, source
                self.refusal = None if source in usable else Refusal("", "mend it", True)

            def close(self):
                pass

        monkeypatch.setattr(handles, "Pool", Pool)
        dropped = {}
        pools = handles.launch_backends(
            make_plan(Options()), ExitStack(), on_drop=dropped.__setitem__
        )
        return [pool.source for pool in pools], dropped

    return run


def test_every_usable_gpu_backend_runs_and_the_others_are_named(machine, launch):
    machine.add_nvidia()
    assert launch(["torch-cuda", "cupy"]) == (["torch-cuda", "cupy"], {})
    assert launch(["cupy"]) == (["cupy"], {"torch-cuda": "mend it"})


@pytest.mark.parametrize("vendor", ["nvidia", "amd", "intel"])
def test_a_gpu_that_no_backend_can_use_is_an_error(machine, launch, vendor):
    getattr(machine, f"add_{vendor}")()
    with pytest.raises(UsageError, match=r"(?s)torch-cuda: mend it.*cupy: mend it.*-b torch-cpu"):
        launch(["torch-cpu"])


def test_without_a_gpu_each_output_names_the_dropped_backends(command, cli):
    done = command("opcheck", "run", "-n", 0, "--op", "neg", "--dtype", "int32", "--sample", 1)
    assert done.status == 0
    folder = done.folder / "reports"
    texts = [done.output, done.page, (folder / "summary.md").read_text()]
    texts.append("".join(ElementTree.parse(folder / "junit.xml").getroot().itertext()))
    texts.append(cli("report", folder, "--out", done.folder / "again")[1])
    for backend in ("torch-cuda", "cupy"):
        assert all(f"not run: {backend}: no GPU is visible" in text for text in texts)

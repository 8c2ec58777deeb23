"""The gate of the example workflow, run by bash as GitHub would, with a folder for the cache."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.results import result

WORKFLOW = (Path(__file__).parents[2] / "examples" / "github-workflow.yml").read_text()
OLD_FAULT = [result("fail"), result(op="abs")]
NEW_FAULT = [result("fail"), result("fail", "abs")]


def step(name):
    return WORKFLOW.partition(f"- name: {name}")[2].partition("\n      - ")[0]


@pytest.fixture
def on_main(tmp_path, write_results):
    """Gives whether the job passes. The cache is saved only if it does, as by a plain `if`."""
    script = textwrap.dedent(step("Merge the shards").partition("run: |\n")[2])
    script = f'opcheck() {{ "{sys.executable}" -m opcheck "$@"; }}\n{script}'
    assert re.findall("if: (.*)", step("Save the baseline")) == ["github.ref == 'refs/heads/main'"]
    [cached] = set(re.findall("path: (.*)", step("Fetch the baseline") + step("Save the baseline")))
    cache, job = tmp_path / "cache", tmp_path / "job"

    def run(results, accept=False, plan=None):
        shutil.rmtree(job, ignore_errors=True)
        (job / "shards").mkdir(parents=True)
        if cache.exists():
            shutil.copytree(cache, job / "reports")
        write_results(job / "shards" / "1.jsonl", results, plan)
        environment = os.environ | {"ACCEPT": str(accept).lower()}
        if subprocess.run(["bash", "-ec", script], cwd=job, env=environment).returncode:
            return False
        cache.mkdir(exist_ok=True)
        for file in job.glob(cached):
            shutil.copy(file, cache)
        return True

    return run


@pytest.mark.long
def test_a_failing_backend_gets_a_baseline_when_asked_and_keeps_it(on_main):
    assert [on_main(OLD_FAULT) for _ in range(2)] == [False, False]
    assert not on_main(OLD_FAULT, accept=True, plan={"cases": {"neg:float32": 1}})
    assert on_main(OLD_FAULT, accept=True)
    runs = (OLD_FAULT, NEW_FAULT, NEW_FAULT, [result(), result(op="abs")], OLD_FAULT)
    assert list(map(on_main, runs)) == [True, False, False, True, False]


def test_a_sound_backend_gets_one_unasked(on_main):
    assert [on_main(results) for results in ([result(), result(op="abs")], [result()])] == [1, 0]


def test_no_self_hosted_job_takes_a_pull_request_from_a_fork():
    jobs = re.split(r"\n  \w+:\n", WORKFLOW.partition("\njobs:")[2])
    [job] = [job for job in jobs if "runs-on: self-hosted" in job]
    assert re.search(r"\n    if: .*head\.repo\.full_name == github\.repository\n", job)

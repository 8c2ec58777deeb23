"""The results that the repository keeps."""

import gzip
import json
from pathlib import Path

from opcheck.report.summary import CLEAN, Summary
from opcheck.result import Result

STORED = Path(__file__).parents[1] / "reports" / "torch-cuda-standard.jsonl.gz"


def test_the_stored_gpu_run_is_complete_and_clean():
    header, *lines = map(json.loads, gzip.decompress(STORED.read_bytes()).splitlines())
    summary = Summary(header, [Result.from_json(line) for line in lines], stale=[], errors=[])
    assert (header["format"], header["plan"]["backends"]) == (1, ["torch-cuda"])
    assert summary.exit_status == CLEAN
    assert STORED.stat().st_size < 2_000_000

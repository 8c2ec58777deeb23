"""What `opcheck compare` is asked about a generated kernel, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from opcheck.core.contract import Contract
from opcheck.core.grades import sum_up_grades
from opcheck.core.precision import Precision
from opcheck.core.result import Result
from opcheck.core.result_text import count_labels

FORMAT = 1
# KernelBench only ever passes finite values, in tensors that it has just allocated.
BENCHMARK_CONTRACT = Contract(
    contiguous=True, aligned=256, finite=True, default_stream=True, aliasing=False
)


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A task's file, a solution's file, and how to compare them.

    dtype: what the models and the floating-point inputs are converted to, if anything.
    precision: None for what PyTorch's default flags allow the task's own model.
    only_cases: if any, the ids of the only cases to run.
    """

    task: Path
    solution: Path
    device: str = "cpu"
    dtype: str | None = None
    contract: Contract = BENCHMARK_CONTRACT
    precision: Precision | None = None
    seeds: Sequence[int] = (0,)
    level: str = "standard"
    training: bool = True
    running_stats: bool = True
    gradients: bool = False
    strict: bool = False
    class_name: str = "ModelNew"
    only_cases: frozenset[str] = frozenset()


class Ending(StrEnum):
    """The verdict on a submission, in one word."""

    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    LOAD_ERROR = "load-error"
    UNJUDGED = "unjudged"
    TASK_ERROR = "task-error"
    USAGE_ERROR = "usage-error"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class SubmissionVerdict:
    """The verdict on a submission, or on one step of judging it.

    seeds: those that were tried. Any but the last have passed.
    output: the end of what the two files printed.
    """

    ending: Ending
    message: str = ""
    results: Sequence[Result] = ()
    failures: Sequence[Result] = ()
    not_run: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    contract: Contract | None = None
    precision: Precision | None = None
    seeds: Sequence[int] = ()
    output: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints, less the command's own arguments.

        format: 1.
        verdict, message: the verdict in one word, and its explanation.
        environment: PyTorch's version and the device.
        contract, precision: their fields as they were applied, or null if the task did not run.
        seeds, counts, not_run: the seeds that were tried, the cases by status, and what was left
            out.
        grades: each tensor's grade.
        failures: each failing case's `id`, `status`, `note` and `findings`.
        output: the last 4,000 bytes that the two files and their compilers printed.
        """
        return {
            "format": FORMAT,
            "verdict": self.ending,
            "message": self.message,
            "environment": self.environment,
            "contract": self.contract and vars(self.contract),
            "precision": self.precision and vars(self.precision),
            "seeds": self.seeds,
            "counts": count_labels(self.results),
            "grades": {key.tensor: grade for key, grade in sum_up_grades(self.results).items()},
            "failures": list(map(_describe_failure, self.failures)),
            "not_run": self.not_run,
            "output": self.output,
        }


def _describe_failure(result: Result) -> dict[str, Any]:
    findings = [{"tensor": f.tensor, "symptom": f.symptom, "text": f.text} for f in result.findings]
    return {"id": result.id, "status": result.status, "findings": findings, "note": result.note}

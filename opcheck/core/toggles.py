"""Environment variables that change how a backend computes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from opcheck.core.errors import UsageError, require

NOTHING, ROUNDING, PRECISION = CHANGES = ("nothing", "rounding", "precision")
# A result's `observed["bits"]` if the bits differ, and would without the setting too.
ANYWAY = "vary anyway"
MAX_TOGGLES, MAX_VALUES, MAX_VALUE_LENGTH = 32, 16, 1000
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


@dataclass(frozen=True)
class Toggle:
    """An environment variable to try, and what it is allowed to change.

    values: each is compared with leaving the variable as it was inherited.
    may_change: "nothing", "rounding", or the "precision" that the backend declares.
    fresh: whether it is read once per process, so that each value needs a process of its own.
    """

    name: str
    values: Sequence[str | int] = ("1",)
    _: KW_ONLY
    may_change: str = ROUNDING
    fresh: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise UsageError(
                f"{self.name!r} is no variable's name. Use up to 128 letters, digits and '_'"
            )
        given = self.values if isinstance(self.values, list | tuple) else [self.values]
        values = tuple(dict.fromkeys(_format_value(self.name, value) for value in given))
        if not 0 < len(values) <= MAX_VALUES:
            raise UsageError(f"{self.name} needs from 1 to {MAX_VALUES} values")
        require(f"may_change of {self.name}", self.may_change, CHANGES)
        if not isinstance(self.fresh, bool):
            raise UsageError(f"fresh of {self.name} must be true or false, without quotes")
        object.__setattr__(self, "values", values)


def _format_value(name: str, value: object) -> str:
    text = str(value)
    if type(value) not in (str, int) or not text.isprintable() or len(text) > MAX_VALUE_LENGTH:
        raise UsageError(
            f"{name} cannot take {text[:50]!r}. A value is a whole number, or a quoted text of "
            f"up to {MAX_VALUE_LENGTH:,} printable characters"
        )
    return text


def index_toggles(toggles: Iterable[Toggle]) -> dict[str, Toggle]:
    """Return toggles by name. A later one replaces an earlier one of the same name."""
    named = {toggle.name: toggle for toggle in toggles}
    if len(named) > MAX_TOGGLES:
        raise UsageError(f"{len(named)} toggles are over the limit of {MAX_TOGGLES}. Drop some")
    return named


TF32 = Toggle("OPCHECK_TF32", may_change=PRECISION, fresh=False)
TRUE_FP16 = Toggle("OPCHECK_TRUE_FP16", may_change=PRECISION, fresh=False)
DETERMINISTIC = Toggle("OPCHECK_DETERMINISTIC", fresh=False)
# Fresh, since a library keeps the first kernel that it chose for a shape, tuned or not.
AUTOTUNE = Toggle("OPCHECK_AUTOTUNE")
CUDNN = Toggle("OPCHECK_CUDNN", ["0"], fresh=False)
TF32_OVERRIDE = Toggle("NVIDIA_TF32_OVERRIDE", ["0"], may_change=PRECISION)
CUBLAS_WORKSPACE = Toggle("CUBLAS_WORKSPACE_CONFIG", [":16:8"])
LAUNCH_BLOCKING = Toggle("CUDA_LAUNCH_BLOCKING", may_change=NOTHING)
CPU_CAPABILITY = Toggle("ATEN_CPU_CAPABILITY", ["default", "avx2"])
ONEDNN_ISA = Toggle("ONEDNN_MAX_CPU_ISA", ["AVX", "AVX2"])
THREADS = Toggle("OMP_NUM_THREADS", ["1", "3"])

FUSION = Toggle("OPCHECK_FUSION", fresh=False)
LAYOUT = Toggle("OPCHECK_LAYOUT", fresh=False)
AMP = Toggle("OPCHECK_AMP", ["float16", "bfloat16"], may_change=PRECISION, fresh=False)
CUDA_GRAPHS = Toggle("OPCHECK_CUDA_GRAPHS", fresh=False)

FOR_BLOCKS = index_toggles((FUSION, LAYOUT, AMP, CUDA_GRAPHS))
FOR_GPUS = (
    *(TF32, TRUE_FP16, DETERMINISTIC, AUTOTUNE, CUDNN),
    *(TF32_OVERRIDE, CUBLAS_WORKSPACE, LAUNCH_BLOCKING),
)
FOR_CPUS = (DETERMINISTIC, CPU_CAPABILITY, ONEDNN_ISA, THREADS)
SHIPPED_TOGGLES = index_toggles(FOR_GPUS + FOR_CPUS) | FOR_BLOCKS
# These are no toggles, but they too change which kernels run, or where.
_OTHER_VARIABLES = """
    CUDA_VISIBLE_DEVICES CUDA_MODULE_LOADING CUBLAS_EMULATION_STRATEGY CUBLASLT_WORKSPACE_SIZE
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING PYTHONHASHSEED
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_CUDNN_V8_API_DISABLED
    DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE MKL_CBWR MKL_ENABLE_INSTRUCTIONS TRITON_F32_DEFAULT
""".split()  # noqa: SIM905
KNOWN_VARIABLES = (*SHIPPED_TOGGLES, *_OTHER_VARIABLES)


def make_toggle(name: str, fields: Mapping[str, Any]) -> Toggle:
    """Make a user's toggle. With a shipped toggle's name, it keeps the fields that are left out."""
    for key in fields:
        require(f"key of {name}", key, ("values", "may_change", "fresh"))
    return replace(SHIPPED_TOGGLES.get(name) or Toggle(name), **fields)


def parse_toggle(text: str) -> Toggle:
    """Parse NAME=A,B or NAME:may_change=A,B, as given after `--toggle`."""
    head, equals, values = text.partition("=")
    if not equals:
        raise UsageError(f"give the toggle {text!r} its values, as in {head or 'NAME'}=0,1")
    name, colon, may_change = head.partition(":")
    promise = {"may_change": may_change} if colon else {}
    return make_toggle(name, {"values": values.split(","), **promise})


def format_toggle(toggle: Toggle) -> str:
    """Write a toggle as `parse_toggle` reads it."""
    promise = "" if toggle.may_change == ROUNDING else f":{toggle.may_change}"
    return f"{toggle.name}{promise}={','.join(map(str, toggle.values))}"

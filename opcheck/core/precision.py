"""What a kernel declares about its arithmetic."""

from dataclasses import dataclass, fields

from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS
from opcheck.core.errors import UsageError, require
from opcheck.core.grades import Grade

# From the finest to the coarsest.
REQUANTISED_FORMATS = ("int8", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True, kw_only=True, repr=False)
class Precision:
    """The arithmetic that a kernel uses. A field left as None follows the dtype under test.

    storage: the type that intermediate results are rounded to. By default the tested dtype.
    accumulator: the type of running sums. By default float32, or float64 for float64 storage.
    matmul_input: the type that float32 operands of a matrix product are cut to, such as "tf32".
    partial_sums: the type in which the few partial results of a split product are combined.
    split_to_fill: whether a product is split only to fill the device, as cuBLAS's are. A large
        one with aligned operands is then allowed fewer parts, or none.
    float8_promotion: how many terms of a float8 product are added up in the tensor cores' short
        accumulator before their sum moves to float32. With 0, none are.
    fast_accum: whether that sum never moves, as under PyTorch's `use_fast_accum`.
    requantise: the format that a kernel scales and rounds the operands of its products to, where
        the reference does not: "int8", "float8_e4m3fn" or "float8_e5m2".
    flush_to_zero: whether subnormal float32 and float64 numbers may be treated as zero.
    autocast: for a block, the type that mixed precision narrows its products to.
    grade: the lowest grade that a tensor may have in any parity case, such as "float32 inside".
    """

    storage: str | None = None
    accumulator: str | None = None
    matmul_input: str | None = None
    partial_sums: str | None = None
    split_to_fill: bool = False
    float8_promotion: int = 128
    fast_accum: bool = False
    requantise: str | None = None
    flush_to_zero: bool = False
    autocast: str | None = None
    grade: str | None = None

    def __post_init__(self) -> None:
        for name in ("storage", "accumulator", "partial_sums", "matmul_input", "autocast"):
            if (value := getattr(self, name)) is not None:
                require(f"{name} type", value, FORMATS if name == "matmul_input" else FLOAT_DTYPES)
        if self.requantise is not None:
            require("format to requantise to", self.requantise, REQUANTISED_FORMATS)
        if self.grade is not None:
            require("grade", self.grade, [grade.value for grade in Grade])
            object.__setattr__(self, "grade", str(self.grade))  # a member's repr is no source text
        if type(self.float8_promotion) is not int or self.float8_promotion < 0:
            raise UsageError(
                f"float8_promotion must be a number of terms, such as 128: "
                f"{self.float8_promotion!r}. If the sum is never promoted, pass fast_accum=True"
            )

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Precision({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def storage_type(self, dtype: str) -> str:
        return self.storage or (dtype if dtype in FLOAT_DTYPES else "float64")

    def compute_type(self, dtype: str) -> str:
        """Return the dtype in which library functions such as exp are evaluated."""
        return "float64" if self.storage_type(dtype) == "float64" else "float32"


@dataclass(frozen=True, kw_only=True, repr=False)
class Inside(Precision):
    """The arithmetic inside a kernel of some grade, before it rounds its results to their dtypes.

    is_stable: it avoids the textbook formulas that cancel or overflow, which budgets allow for.
    """

    is_stable: bool = False

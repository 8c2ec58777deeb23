"""Runs kernels on JAX arrays: each call under `jax.jit`, and its backward pass from `jax.vjp`."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opcheck import Precision, Toggle, UsageError
from opcheck.backends import ArrayBackend, Kernel, OpSpec
from opcheck.backends.jax.devices import find_device
from opcheck.backends.jax.library import IMPORT_ERROR, jax
from opcheck.backends.jax.state import Cell, run_pure, unwrap

_TF32 = Toggle("OPCHECK_TF32", may_change="precision", fresh=False)
# By the start of `jax_default_matmul_precision`, for the settings that name their operands' type.
_ALGORITHMS = {"BF16_": "bfloat16", "F16_": "float16", "TF32_": "tf32", "F32_": None, "F64_": None}
# Each executable holds memory maps, of which Linux gives a process 65,530.
_CASES_BETWEEN_CLEARINGS = 500
# What JAX raises for a `custom_vjp` function, and for a callback.
_NO_FORWARD_MODE = re.compile("can't apply forward-mode|not support JVP|cannot be differentiated")


class JaxBackend(ArrayBackend):
    """Give a subclass a `name` and its `ops`. State arrives as a `jax.Ref`.

    device: None for JAX's default one, or text such as "cpu", "gpu" or "cuda:1".
    """

    device: str | None = None
    _has_own_process = False
    _cases = 0

    def missing(self) -> str | None:
        if IMPORT_ERROR:
            return f'JAX cannot be imported ({IMPORT_ERROR}). pip install "/path/to/opcheck[jax]"'
        try:
            self.download(self.upload(np.zeros(1, np.float32)))
        except UsageError as error:
            return str(error)
        except RuntimeError as error:
            return f"JAX cannot use {self._device}: {error}".splitlines()[0]
        return None

    def setup(self) -> None:
        jax.config.update("jax_default_matmul_precision", "highest")
        jax.config.update("jax_traceback_filtering", "off")  # it adds a note to every error
        self._has_own_process = True

    def environment(self) -> dict[str, str]:
        is_cpu = self._device.platform == "cpu"
        device = f"cpu ({platform.machine()})" if is_cpu else self._device.device_kind
        return {"jax": jax.__version__, "device": device}

    def card(self) -> str:
        return super().card() if self._device.platform == "cpu" else str(self._device)

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return Precision(
            matmul_input=self._read_matmul_input() if dtype == "float32" else None,
            flush_to_zero=self._device.platform != "gpu",
        )

    def common_toggles(self) -> Sequence[Toggle]:
        """Offer TF32 on a GPU, but not in a caller's process, whose settings come first."""
        is_offered = self._has_own_process and self._device.platform == "gpu"
        return [_TF32] if is_offered else []

    def switched(self, name: str, value: str) -> AbstractContextManager[object]:
        if name == _TF32.name and value == "1":
            return jax.default_matmul_precision("tensorfloat32")
        return nullcontext()

    def toggle_state(self, name: str) -> str | None:
        return (self._read_matmul_input() or "float32") if name == _TF32.name else None

    @contextmanager
    def scope(self, op: OpSpec, dtypes: Set[str]) -> Iterator[None]:
        """Turn on 64-bit types only where they are needed, since they change what `jnp` makes."""
        is_counting = dtypes.isdisjoint(("float32", "float16", "bfloat16"))
        may_widen = is_counting or op.name == "cast" or "indices" in op.outputs
        is_wide = may_widen or not dtypes.isdisjoint(("float64", "int64"))
        self._cases += 1
        if self._has_own_process and self._cases % _CASES_BETWEEN_CLEARINGS == 0:
            jax.clear_caches()
        try:
            with (
                jax.enable_x64(True) if is_wide else nullcontext(),
                jax.default_device(self._device),
            ):
                yield
        finally:
            self._written.clear()

    def upload(self, array: np.ndarray) -> Any:
        # A copy, since on a CPU JAX may keep the array's own memory.
        return jax.device_put(array.copy(), self._device)

    def upload_state(self, array: np.ndarray) -> Any:
        return Cell(self.upload(array))

    def download(self, tensor: Any) -> np.ndarray:
        return np.array(unwrap(tensor))

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array | Cell)

    def detached(self, tensor: Any) -> Any:
        return jax.lax.stop_gradient(tensor[...] if isinstance(tensor, jax.Ref) else tensor)

    def seed(self, number: int) -> None:
        self._generator = np.random.default_rng(number)

    def compile(self, program: Kernel) -> Kernel:
        @cache
        def jitted(states: tuple[int, ...]) -> Kernel:
            return jax.jit(partial(run_pure, program, states))

        def run(*tensors: Any) -> list[Any]:
            states = tuple(place for place, x in enumerate(tensors) if isinstance(x, Cell))
            bits = self._generator.integers(2**32, size=2, dtype=np.uint32)
            outputs, values = jitted(states)(bits, *map(unwrap, tensors))
            for place, value in zip(states, values, strict=True):
                tensors[place].value = value
                self._written.append(tensors[place])
            return outputs

        return run

    def vjp(
        self, function: Callable[..., list[Any]], inputs: Sequence[Any]
    ) -> tuple[list[Any], Callable[[Sequence[Any]], Sequence[Any]]]:
        outputs, jax_vjp = self._differentiate(
            lambda traced, arrays: jax.vjp(traced, *arrays, has_aux=True), function, inputs
        )
        return outputs, lambda upstream: jax_vjp(list(map(_make_cotangent, upstream, outputs)))

    def jvp(
        self, function: Callable[..., list[Any]], inputs: Sequence[Any], tangents: Sequence[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        transform = partial(jax.jvp, tangents=list(tangents), has_aux=True)
        try:
            outputs, found = self._differentiate(transform, function, inputs)
        except (TypeError, ValueError) as error:
            if _NO_FORWARD_MODE.search(str(error)):
                raise NotImplementedError(str(error)) from None
            raise
        return outputs, [None if t.dtype == jax.float0 else t for t in found]

    def _differentiate(
        self, transform: Kernel, function: Callable[..., list[Any]], inputs: Sequence[Any]
    ) -> tuple[list[Any], Any]:
        """Apply vjp or jvp. Cells hold tracers meanwhile, so their values leave as `aux`."""
        start = len(self._written)

        def traced(*arrays: Any) -> tuple[list[Any], list[Any]]:
            tensors = list(arrays)
            for place, cell in enumerate(inputs):
                if isinstance(cell, Cell):
                    cell.value, tensors[place] = arrays[place], cell
            return function(*tensors), [cell.value for cell in self._written[start:]]

        outputs, derivative, values = transform(traced, list(map(unwrap, inputs)))
        for cell, value in zip(self._written[start:], values, strict=True):
            cell.value = value
        return outputs, derivative

    @cached_property
    def _device(self) -> Any:
        return find_device(self.device)

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(0)

    @cached_property
    def _written(self) -> list[Cell]:
        return []

    def _read_matmul_input(self) -> str | None:
        setting, kind = jax.default_matmul_precision.value or "default", self._device.platform
        for start, cut in _ALGORITHMS.items():
            if setting.startswith(start):
                return cut
        if kind == "cpu" or setting in ("highest", "float32"):
            return None
        return "tf32" if kind == "gpu" else "bfloat16"


def _make_cotangent(gradient: Any, output: Any) -> Any:
    """Fit an upstream gradient to its output's dtype. A wrong dtype is reported by itself."""
    if not jax.numpy.issubdtype(output.dtype, np.floating):
        return np.zeros(output.shape, jax.float0)
    return jax.numpy.zeros_like(output) if gradient is None else gradient.astype(output.dtype)

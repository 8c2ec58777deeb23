"""Kernels on `cupy.ndarray`s."""

import re
from functools import cached_property
from typing import Any

from opcheck.backends.arrays.backend import ArrayBackend
from opcheck.backends.cupy import device as gpu
from opcheck.backends.cupy.ndarray_adapter import NdarrayAdapter
from opcheck.core.dtypes import Array, Shape
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec

_DEVICE = re.compile(r"cuda(:[0-9]{1,4})?")
# `cupy.array` copies through pinned memory, which CuPy then keeps.
_MOST_PINNED_BYTES = 2**26


class CupyBackend(ArrayBackend):
    """Give a subclass a `name` and its `ops`. bfloat16 is that of ml_dtypes.

    device: such as "cuda:1". With None or "cuda" it is the current one.
    """

    device: str | None = None

    def missing(self) -> str | None:
        named = "cuda" if self.device is None else self.device
        if not (isinstance(named, str) and _DEVICE.fullmatch(named)):
            return (
                f"CuPy's arrays cannot be on {named!r}. Use 'cuda' or one such as 'cuda:1', "
                "or NumPy's arrays for a CPU"
            )
        if gpu.cupy is None:
            return gpu.explain_absence()
        try:
            if self._gpu.id >= gpu.cupy.cuda.runtime.getDeviceCount():
                return f"CuPy sees no GPU {named}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            with self._gpu:
                gpu.cupy.zeros(1).get()
        except Exception as error:
            return gpu.explain_unusable(error)
        return None

    def setup(self) -> None:
        self._gpu.use()
        gpu.set_up()

    def environment(self) -> dict[str, str]:
        cuda = gpu.cupy.cuda.runtime.runtimeGetVersion()
        with self._gpu:
            return {
                "cupy": gpu.cupy.__version__,
                "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
                "device": gpu.get_properties()["name"].decode(),
            }

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """Declare flush-to-zero: CuPy compiles every kernel with -ftz=true, a RawKernel too."""
        return Precision(flush_to_zero=True)

    def card(self) -> str:
        with self._gpu:
            return gpu.read_card_uuid()

    def measure_free_memory(self) -> int:
        with self._gpu:
            return gpu.measure_free_memory()

    def upload(self, array: Array) -> Any:
        with self._gpu:
            if array.nbytes < _MOST_PINNED_BYTES:
                return gpu.cupy.array(array)
            tensor = gpu.cupy.empty(array.shape, array.dtype)
            tensor.set(array)
            return tensor

    def download(self, tensor: Any) -> Array:
        return tensor.get()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, gpu.cupy.ndarray) and value.device.id == self._gpu.id

    def view(self, memory: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        size = memory.itemsize
        start = memory.data + offset * size if memory.size else memory.data
        return gpu.cupy.ndarray(shape, memory.dtype, start, tuple(s * size for s in strides))

    def seed(self, number: int) -> None:
        """Seed the functions of `cupy.random`."""
        with self._gpu:
            gpu.cupy.random.set_random_state(gpu.cupy.random.RandomState(number))

    @cached_property
    def _adapter(self) -> NdarrayAdapter:
        return NdarrayAdapter(self, self._gpu)

    @cached_property
    def _gpu(self) -> Any:
        index = (self.device or "").partition(":")[2]
        return gpu.cupy.cuda.Device(int(index) if index else None)

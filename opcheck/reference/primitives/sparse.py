"""Sparse tensors: zero wherever they store nothing, and multiplied by SciPy."""

import numpy as np
from scipy import sparse

from opcheck.core.arrays import Array
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.primitives.choices import where


class SparseVar(Var):
    """A dense tensor and the mask of its stored entries. Only those get a gradient."""

    __slots__ = ("stored",)

    def __init__(self, dense: Var, stored: Array) -> None:
        super().__init__(dense.samples, (dense, lambda g: where(stored, g, 0.0)))
        self.stored = stored

    @property
    def mT(self) -> "SparseVar":
        return SparseVar(super().mT, self.stored.T)


def sparse_matmul(a: SparseVar, b: Var) -> Var:
    """Multiply two matrices. What `a` does not store takes no part, even beside a NaN."""
    pattern = sparse.csr_array(a.stored)

    def multiply(left: Array, right: Array) -> Array:
        matrix = sparse.csr_array((left[a.stored], pattern.indices, pattern.indptr), shape=a.shape)
        return matrix @ right

    count = max(len(a.samples), len(b.samples))
    lefts, rights = (np.broadcast_to(x.samples, (count, *x.shape)) for x in (a, b))
    samples = arithmetic().round_sum(
        np.stack(list(map(multiply, lefts, rights))),
        lambda: multiply(a.exact**2, b.exact**2)[None],
        a.stored.sum(1, keepdims=True),
        product=True,
    )
    return Var(samples, (a, lambda g: g @ b.mT), (b, lambda g: sparse_matmul(a.mT, g)))

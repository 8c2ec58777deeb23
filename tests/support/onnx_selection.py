"""ONNX's nodes that select and scatter, as calls of the reference."""

import numpy as np

REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def list_nodes(ours):
    """Return the translations by node. ours: the catalogue's ops on arrays."""

    def argmax(x, axis=0, keepdims=1, select_last_index=0):
        if not select_last_index:
            return ours.argmax(x, axis, bool(keepdims))
        return x.shape[axis] - 1 - argmax(ours.flip(x, (axis,)), axis, keepdims)

    def topk(x, k, axis=-1, largest=1, sorted=1):
        """ONNX wants the first of equal values, as a stable sort gives them."""
        best = ours.topk(x, k.item(), axis, bool(largest), bool(sorted))
        every = ours.sort(x, axis, bool(largest), stable=True)
        np.testing.assert_array_equal(best, [y.take(range(k.item()), axis) for y in every])
        return best

    def scatter(x, index, updates, axis=0, reduction="none"):
        given = x, axis, index % x.shape[axis], updates
        if reduction in ("none", "add"):
            return (ours.scatter if reduction == "none" else ours.scatter_add)(*given)
        return ours.scatter_reduce(*given, REDUCTIONS[reduction])

    def scatter_nd(x, indices, updates, reduction="none"):
        at = list(np.moveaxis(indices, -1, 0))
        if reduction in ("none", "add"):
            return ours.index_put(x, at, updates, reduction == "add")
        places = np.arange(x.size).reshape(x.shape)[tuple(at)]
        return scatter(x.ravel(), places.ravel(), updates.ravel(), 0, reduction).reshape(x.shape)

    return {
        "ArgMax": argmax,
        "ArgMin": lambda x, **attributes: argmax(ours.neg(x), **attributes),
        "TopK": topk,
        "GatherElements": lambda x, index, axis=0: ours.gather(x, axis, index % x.shape[axis]),
        "Scatter": scatter,
        "ScatterElements": scatter,
        "ScatterND": scatter_nd,
        "Trilu": lambda x, k=None, upper=1: ours.masked_fill(
            x, ~(np.triu if upper else np.tril)(np.ones(x.shape, bool), 0 if k is None else k), 0
        ),
    }

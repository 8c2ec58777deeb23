"""What scripts need whatever their library."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

Tensors = dict[str, Any]
Kernel = Callable[[Tensors], Any]

DATA: Any
OUTPUTS: list[str]
values: Callable[[Any], Any]
memory: Callable[[Any], Any]


def flat(result: Any) -> list[Any]:
    return [y for x in result for y in flat(x)] if isinstance(result, tuple | list) else [result]


def named(result: Any) -> Tensors:
    outputs = flat(result) if OUTPUTS else []
    if len(outputs) != len(OUTPUTS) or not all(hasattr(y, "shape") for y in outputs):
        finish(f"forward: returned {[type(y).__name__ for y in outputs]}, wanted {OUTPUTS}")
    return dict(zip(OUTPUTS, outputs, strict=True))


def forward(kernel: Kernel, t: Tensors) -> Tensors:
    return t | named(kernel(t))


def compiled_by(compiler: Any, kernel: Kernel, names: list[str]) -> Kernel:
    program = compiler(lambda *tensors: flat(kernel(dict(zip(names, tensors, strict=True)))))
    return lambda t: program(*(t[name] for name in names))


def wrong_values(name: str, found: Tensors, dtype: str, read: Any = None) -> str | None:
    """Compares a tensor with its exact value, computed in float64."""
    x, exact, allowed = found.get(name), DATA[f"exact.{name}"], DATA[f"allowed.{name}"]
    if x is None:  # a gradient may be absent where it is zero
        return f"{name}: it is missing" if np.any(np.abs(exact) > allowed) else None
    form = str(x.dtype).removeprefix("torch."), tuple(x.shape)
    if form != (dtype, exact.shape):
        return f"{name}: got {form}, wanted {dtype, exact.shape}"
    got = (read or values)(x)
    with np.errstate(invalid="ignore"):
        right = (np.abs(got - exact) <= allowed) | np.isinf(allowed)
    for valid in (exact, *DATA.get(f"also.{name}", ())):
        right |= (got == valid) | (np.isnan(got) & np.isnan(valid))
    if right.all():
        return None
    at = tuple(np.argwhere(~right)[0].tolist())
    return (
        f"{name}: {np.sum(~right)} of {right.size} elements are wrong. At {list(at)}: "
        f"got {got[at]}, wanted {exact[at]}, allowed an error of {allowed[at]:.2g}"
    )


def wrong_overall(name: str, found: Tensors, most_rms: float, most_scale: float) -> str | None:
    """Errors that are small one by one, and too large or too one-sided together."""
    counted = DATA[f"counted.{name}"]
    exact, allowed = DATA[f"exact.{name}"][counted], DATA[f"allowed.{name}"][counted]
    error, signal = (values(found[name])[counted] - exact) / allowed, exact / allowed
    rms, scale = np.sqrt(np.mean(error**2)), error @ signal / max(signal @ signal, 1 / 256)
    if rms > most_rms:
        return f"{name}: the RMS error is {rms:.3g} of what one element may have, over {most_rms}"
    if abs(scale) > most_scale:
        return f"{name}: the whole tensor is scaled by 1{scale:+.3g}, allowed {most_scale}"
    return None


def as_for_logits(gradient: Any, log_probs: Any) -> Any:
    """PyTorch gives the gradient for the logits. This maps it and the true one to the same."""
    g, y = values(gradient), np.nan_to_num(values(log_probs), nan=0, neginf=-np.inf)
    y = np.exp(y - y.max(-1, keepdims=True))
    return g - y / y.sum(-1, keepdims=True) * g.sum(-1, keepdims=True)


def written(name: str, t: Tensors) -> str | None:
    """Looks at the memory in and around an input, wherever the kernel must leave it alone."""
    before, after = DATA[name].astype(np.float64), memory(t[name])[: DATA[name].size]
    changed = (before != after) & ~(np.isnan(before) & np.isnan(after)) & DATA[f"fixed.{name}"]
    places = np.flatnonzero(changed)
    if not places.size:
        return None
    return f"{name}: the kernel wrote {places.size} elements of its memory, from {places[0]} on"


def snapshot(found: Tensors, names: list[str]) -> Tensors:
    return {name: values(found[name]) for name in names}


def different(first: Tensors, second: Tensors, when: str) -> list[str]:
    return [
        f"{name}: {np.sum(x.view(np.int64) != second[name].view(np.int64))} of {x.size} elements "
        f"differ {when}"
        for name, x in first.items()
        if x.tobytes() != second[name].tobytes()
    ]


def from_another_process(own: Tensors) -> Tensors:
    """Runs this script again. Given a file's name, it only saves its results there."""
    if sys.argv[1:]:
        np.savez(sys.argv[1], **own)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, f"{folder}/results.npz"], check=True)
        return dict(np.load(f"{folder}/results.npz"))


def finish(*complaints: str | None) -> None:
    print("\n".join(filter(None, complaints)) or "The fault does not show.")
    sys.exit(1 if any(complaints) else 0)

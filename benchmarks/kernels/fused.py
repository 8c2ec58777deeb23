"""Fused layers outside the catalogue, for `opcheck.compare`: references, sound and faulty kernels.

A fused kernel computes in float32 and rounds once. Each fault is one line of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

EPS, IGNORED = 1e-5, -100


class Layer(NamedTuple):
    """inputs: from a dtype and a device. fused: takes the name of a fault, and then the inputs."""

    reference: Callable[..., Any]
    inputs: Callable[..., tuple]
    fused: Callable[..., Any]
    other_ways: dict[str, Callable[..., Any]]
    faults: tuple[str, ...]

    @property
    def sound(self):
        return {"fused": partial(self.fused, None), "itself": self.reference, **self.other_ways}

    @property
    def faulty(self):
        return {fault: partial(self.fused, fault) for fault in self.faults}


def _normal(shape, dtype, device, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_()


def _narrow(x, dtype):
    """A type that is plainly too narrow for a kernel in `dtype`."""
    if dtype is torch.float32:
        return x.half().float()
    mantissa, exponent = torch.frexp(x)
    steps = 1 / torch.finfo(dtype).eps / 16
    return torch.ldexp((mantissa * steps).round() / steps, exponent)


def _running_sum(x, dim, dtype):
    """In the 16-bit type, one term after another."""
    narrow = torch.float16 if dtype is torch.float32 else dtype
    total = torch.zeros_like(x.select(dim, 0), dtype=narrow)
    for term in x.unbind(dim):
        total = (total.float() + term).to(narrow)
    return total.float()


def rms_norm_reference(x, residual, weight, eps=EPS):
    hidden = x + residual
    wide = hidden.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * normed.to(x.dtype), hidden


def _rms_norm_unfused(x, residual, weight, eps=EPS):
    hidden = x + residual
    size = torch.linalg.vector_norm(hidden.float(), dim=-1, keepdim=True)
    scale = (size.square() / x.shape[-1] + eps).sqrt()
    return hidden / scale.to(x.dtype) * weight, hidden


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, x, residual, weight, eps=EPS):
        hidden = x.float() + residual.float()
        count = x.shape[-1] - (fault == "n_minus_1")
        squares = hidden.square()
        squares = squares[..., :-1] if fault == "last_column_skipped" else squares
        mean = squares.sum(-1, keepdim=True) / count
        if fault == "narrow_accumulator":
            mean = _running_sum(squares, -1, x.dtype)[..., None] / count
        scale = (mean + eps * (fault != "no_eps")).rsqrt()
        scale = 1 / (mean.sqrt() + eps) if fault == "eps_outside_root" else scale
        ctx.save_for_backward(hidden * scale, scale, weight)
        ctx.fault = fault
        return (hidden * scale * weight.float()).to(x.dtype), hidden.to(x.dtype)

    @staticmethod
    def backward(ctx, g, g_hidden):
        (normed, scale, weight), fault, dtype = ctx.saved_tensors, ctx.fault, g.dtype
        scaled = g.float() * weight.float()
        projection = (scaled * normed).mean(-1, keepdim=True)
        projection = projection * 0.9 if fault == "backward_projection_short" else projection
        through = scale * (scaled - normed * projection)
        total = (through + g_hidden.float()).to(dtype)
        terms = (g.float() * normed).flatten(0, -2)
        g_weight = (terms[:-1] if fault == "weight_gradient_last_row" else terms).sum(0)
        g_residual = through.to(dtype) if fault == "residual_gradient_lost" else total
        return None, total, g_residual, g_weight.to(weight.dtype), None


def swiglu_reference(gate, up):
    return F.silu(gate) * up


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, gate, up):
        ctx.save_for_backward(gate, up)
        ctx.fault, wide = fault, gate.float()
        if fault == "strides_ignored":
            memory = up.untyped_storage().nbytes() // up.itemsize - up.storage_offset()
            up = up.as_strided([up.numel()], [1]).view(up.shape) if memory >= up.numel() else up
        sigmoid = torch.sigmoid(wide * (1.02 if fault == "slope_off" else 1))
        sigmoid = wide.exp() / (1 + wide.exp()) if fault == "exp_overflows" else sigmoid
        sigmoid = _narrow(sigmoid, gate.dtype) if fault == "coarse_sigmoid" else sigmoid
        return (wide * sigmoid * up.float()).to(gate.dtype)

    @staticmethod
    def backward(ctx, g):
        gate, up = (x.float() for x in ctx.saved_tensors)
        sigmoid = torch.sigmoid(gate)
        clipped = gate.clamp(-3, 3) if ctx.fault == "backward_clipped" else gate
        g_gate = g.float() * up * sigmoid * (1 + clipped * (1 - sigmoid))
        g_up = g.float() * gate * sigmoid
        if ctx.fault == "backward_last_element":
            g_up[..., -1, -1] = g_up[..., -1, -2]
        return None, g_gate.to(g.dtype), g_up.to(g.dtype)


def _angles(positions, width, base=10000.0):
    steps = torch.arange(0, width, 2, device=positions.device).float() / width
    return positions.float()[:, None] * (1 / base**steps)


def rotary_reference(q, k, positions):
    angles = _angles(positions, q.shape[-1]).repeat(1, 2)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)

    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return rotated(q), rotated(k)


def _rotary_complex(q, k, positions):
    angles = _angles(positions, q.shape[-1]).double()
    turn = torch.polar(torch.ones_like(angles), angles)
    turned = (torch.complex(*x.double().chunk(2, -1)) * turn for x in (q, k))
    return tuple(torch.cat([z.real, z.imag], -1).to(q.dtype) for z in turned)


def _turned(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, q, k, positions):
        if fault == "last_position_clamped":
            positions = positions.clamp(max=int(positions.max()) - 1)
        angles = _angles(positions, q.shape[-1], 10010.0 if fault == "base_off" else 10000.0)
        angles = angles.half().float() if fault == "angles_in_16_bits" else angles
        if fault == "slowest_pair_unturned":
            angles[:, -1] = 0
        ctx.save_for_backward(cos := angles.cos(), sin := angles.sin())
        ctx.fault = fault
        return _turned(q, cos, sin), _turned(k, cos, sin)

    @staticmethod
    def backward(ctx, g_q, g_k):
        cos, sin = ctx.saved_tensors
        k_sin = sin if ctx.fault == "backward_k_sign" else -sin
        return None, _turned(g_q, cos, -sin), _turned(g_k, cos, k_sin), None


def cross_entropy_reference(hidden, weight, targets, smoothing=0.1):
    logits = F.linear(hidden, weight).float()
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, label_smoothing=smoothing)


def _cross_entropy_online(hidden, weight, targets, smoothing=0.1):
    """In chunks of the vocabulary, with a running logsumexp."""
    logits = [hidden.float() @ part.float().T for part in weight.split(37)]
    total = logits[0].logsumexp(-1)
    for part in logits[1:]:
        total = torch.logaddexp(total, part.logsumexp(-1))
    whole, kept = torch.cat(logits, -1), targets != IGNORED
    picked = whole.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    losses = total - (1 - smoothing) * picked - smoothing * whole.mean(-1)
    return (losses * kept).sum() / kept.sum()


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, hidden, weight, targets, smoothing=0.1):
        logits, kept = hidden.float() @ weight.float().T, targets != IGNORED
        classes = logits.shape[-1]
        count = len(targets) if fault == "ignored_rows_counted" else kept.sum()
        total = (logits[:, :-1] if fault == "last_class_skipped" else logits).logsumexp(-1, True)
        total = logits.exp().sum(-1, True).log() if fault == "no_max_subtracted" else total
        hit = F.one_hot(targets.clamp(min=0), classes).float()
        wanted = (1 - smoothing) * hit + smoothing / classes
        slope = (logits - total).exp() - (hit if fault == "backward_unsmoothed" else wanted)
        slope = slope if fault == "backward_ignored_rows" else slope * kept[:, None]
        ctx.save_for_backward(slope / count, hidden, weight)
        ctx.fault = fault
        return ((wanted * (total - logits)).sum(-1) * kept).sum() / count

    @staticmethod
    def backward(ctx, g):
        slope, hidden, weight = ctx.saved_tensors
        slope = slope if ctx.fault == "upstream_ignored" else slope * g
        g_hidden, g_weight = slope @ weight.float(), slope.T @ hidden.float()
        return None, g_hidden.to(hidden.dtype), g_weight.to(weight.dtype), None, None


def _rms_norm_inputs(dtype, device="cpu", seed=0):
    shapes = [(3, 11, 96), (3, 11, 96), (96,)]
    return tuple(_normal(shape, dtype, device, 3 * seed + n) for n, shape in enumerate(shapes))


def _swiglu_inputs(dtype, device="cpu", seed=0):
    return tuple(_normal((33, 96), dtype, device, 2 * seed + n) for n in range(2))


def _rotary_inputs(dtype, device="cpu", seed=0):
    q, k = (_normal((2, heads, 19, 32), dtype, device, 5 * seed + heads) for heads in (3, 1))
    return q, k, torch.arange(19, device=device) * 53


def _cross_entropy_inputs(dtype, device="cpu", seed=0):
    targets = torch.randint(101, (33,), generator=torch.Generator().manual_seed(seed))
    targets[[4, 20]] = IGNORED
    weight = (_normal((101, 16), dtype, device, 2 * seed + 1) / 4).detach().requires_grad_()
    return _normal((33, 16), dtype, device, 2 * seed), weight, targets.to(device)


def _applying(function, *defaults):
    """Functions of autograd take no keywords and no defaults."""
    return lambda fault, *inputs: function.apply(fault, *inputs, *defaults)


LAYERS = {
    "rms_norm": Layer(
        rms_norm_reference,
        _rms_norm_inputs,
        _applying(_RmsNorm, EPS),
        {
            "unfused": _rms_norm_unfused,
            "pytorch": lambda x, r, w: (F.rms_norm(x + r, w.shape, w, EPS), x + r),
        },
        (
            *("n_minus_1", "last_column_skipped", "narrow_accumulator", "no_eps"),
            *("eps_outside_root", "backward_projection_short", "weight_gradient_last_row"),
            "residual_gradient_lost",
        ),
    ),
    "swiglu": Layer(
        swiglu_reference,
        _swiglu_inputs,
        _applying(_SwiGlu),
        {
            "unfused": lambda gate, up: gate * torch.sigmoid(gate) * up,
            "other_order": lambda gate, up: (gate.float() * up * gate.float().sigmoid()).to(
                up.dtype
            ),
        },
        (
            *("slope_off", "exp_overflows", "coarse_sigmoid", "strides_ignored"),
            *("backward_clipped", "backward_last_element"),
        ),
    ),
    "rotary": Layer(
        rotary_reference,
        _rotary_inputs,
        _applying(_Rotary),
        {"complex": _rotary_complex},
        (
            *("last_position_clamped", "base_off", "angles_in_16_bits", "slowest_pair_unturned"),
            "backward_k_sign",
        ),
    ),
    "cross_entropy": Layer(
        cross_entropy_reference,
        _cross_entropy_inputs,
        _applying(_CrossEntropy, 0.1),
        {"online": _cross_entropy_online},
        (
            *("ignored_rows_counted", "last_class_skipped", "no_max_subtracted"),
            *("backward_unsmoothed", "backward_ignored_rows", "upstream_ignored"),
        ),
    ),
}

"""The CPU time of `opcheck.compare` on references that loop over time in Python.

python -m benchmarks.scans [--scan NAME] [--steps N] [--dtype NAME] [--device cuda] [PART]...

The parts are case (one parity case with gradients), call (a whole default call) and scaling.
"""

import argparse
from collections.abc import Callable
from functools import partial
from time import process_time
from typing import NamedTuple

import torch
import torch.nn.functional as F

import opcheck

CHUNK = 64


def scan_in_parallel(decay, term):
    """Return each state of h = decay * h + term along axis 1, in log2(steps) rounds."""
    shift = 1
    while shift < term.shape[1]:
        term = torch.cat(
            [term[:, :shift], decay[:, shift:] * term[:, :-shift] + term[:, shift:]], 1
        )
        decay = torch.cat([decay[:, :shift], decay[:, shift:] * decay[:, :-shift]], 1)
        shift *= 2
    return term


def scan_in_sequence(decay, term):
    state, states = torch.zeros_like(term[:, 0]), []
    for a, b in zip(decay.unbind(1), term.unbind(1), strict=True):
        states.append(state := a * state + b)
    return torch.stack(states, 1)


def scan_in_chunks(decay, term):
    """Scan each chunk in parallel, and carry the state from one to the next."""
    state, chunks = torch.zeros_like(term[:, :1]), []
    for a, b in zip(decay.split(CHUNK, 1), term.split(CHUNK, 1), strict=True):
        chunks.append(scan_in_parallel(a, torch.cat([a[:, :1] * state + b[:, :1], b[:, 1:]], 1)))
        state = chunks[-1][:, -1:]
    return torch.cat(chunks, 1)


def selective_scan_reference(x, dt, a, b, c):
    """Mamba's state-space layer. It indexes tensors of all steps, and stacks the outputs."""
    decay = (dt.float()[..., None] * a).exp()
    term = (dt.float() * x.float())[..., None] * b.float()[:, :, None]
    state, readout, outputs = torch.zeros_like(decay[:, 0]), c.float(), []
    for t in range(x.shape[1]):
        state = decay[:, t] * state + term[:, t]
        outputs.append(torch.einsum("bdn,bn->bd", state, readout[:, t]))
    return torch.stack(outputs, 1).to(x.dtype)


def selective_scan(x, dt, a, b, c, scan=scan_in_chunks):
    step = dt.float()[..., None]
    states = scan((step * a).exp(), step * b.float()[:, :, None] * x.float()[..., None])
    return (states * c.float()[:, :, None]).sum(-1).to(x.dtype)


def make_selective_scan_inputs(steps, dtype, width=64, states=16):
    x, b, c = (torch.randn(1, steps, n).to(dtype) for n in (width, states, states))
    dt = F.softplus(torch.randn(1, steps, width) - 3).to(dtype)
    return x, dt, -0.5 - 4 * torch.rand(width, states), b, c


def gated_attention_reference(q, k, v, gate):
    """Gated linear attention. It writes each step into a preallocated output."""
    dtype, (q, k, v, gate) = q.dtype, (x.float() for x in (q, k, v, gate))
    state, output = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]), torch.zeros_like(v)
    for t in range(q.shape[2]):
        state = state * gate[:, :, t].exp()[..., None] + k[:, :, t, :, None] * v[:, :, t, None]
        output[:, :, t] = (q[:, :, t, :, None] * state).sum(-2)
    return output.to(dtype)


def gated_attention(q, k, v, gate, scan=scan_in_chunks):
    dtype, (q, k, v, gate) = q.dtype, (x.float().transpose(1, 2) for x in (q, k, v, gate))
    states = scan(gate.exp()[..., None], k[..., None] * v[..., None, :])
    return (q[..., None] * states).sum(-2).transpose(1, 2).to(dtype)


def make_gated_attention_inputs(steps, dtype, heads=2, width=16):
    q, k, v, gate = torch.randn(4, 1, heads, steps, width)
    return [x.to(dtype, copy=True) for x in (q, k, v, F.logsigmoid(gate) / 16)]


def gated_average_reference(x, gate):
    """A gated moving average. It takes slices of length one, and concatenates the outputs."""
    state, outputs = torch.zeros_like(x[:, :1], dtype=torch.float32), []
    for t in range(x.shape[1]):
        keep = gate[:, t : t + 1].float().sigmoid()
        state = keep * state + (1 - keep) * x[:, t : t + 1].float()
        outputs.append(state)
    return torch.cat(outputs, 1).to(x.dtype)


def gated_average(x, gate, scan=scan_in_chunks):
    keep = gate.float().sigmoid()
    return scan(keep, (1 - keep) * x.float()).to(x.dtype)


def make_gated_average_inputs(steps, dtype, width=48):
    return torch.randn(2, steps, width).to(dtype), (torch.randn(2, steps, width) + 3).to(dtype)


class Scan(NamedTuple):
    kernel: Callable
    reference: Callable
    make_inputs: Callable

    def draw_inputs(self, steps, dtype, device="cpu", seed=0, **sizes):
        torch.manual_seed(seed)
        return [x.to(device).requires_grad_() for x in self.make_inputs(steps, dtype, **sizes)]


SCANS = {
    "selective_scan": Scan(selective_scan, selective_scan_reference, make_selective_scan_inputs),
    "gated_attention": Scan(
        gated_attention, gated_attention_reference, make_gated_attention_inputs
    ),
    "gated_average": Scan(gated_average, gated_average_reference, make_gated_average_inputs),
}


def is_given_case(case):
    return set(case.id.partition(case.dtype)[2]) <= {":"}


def run_plain_pass(scan, inputs):
    output = scan.reference(*inputs)
    torch.autograd.grad(output, inputs, torch.ones_like(output))


def run_one_case(scan, inputs):
    [_] = opcheck.compare(
        scan.kernel, scan.reference, *inputs, checks="parity", where=is_given_case
    )


def run_whole_call(scan, inputs):
    opcheck.compare(scan.kernel, scan.reference, *inputs)


def measure_seconds(run, scan, inputs):
    began = process_time()
    run(scan, inputs)
    return process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scan", action="append", choices=SCANS)
    parser.add_argument("--steps", type=int, default=2048)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    runs = {"case": run_one_case, "call": run_whole_call}
    parts = options.parts or [*runs, "scaling"]
    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    for name in options.scan or SCANS:
        scan = SCANS[name]
        draw = partial(scan.draw_inputs, dtype=getattr(torch, options.dtype), device=options.device)
        run_one_case(scan, draw(8))  # the first call imports much
        plain = measure_seconds(run_plain_pass, scan, draw(options.steps))
        print(f"{name}, {options.steps:,} steps: the plain pass takes {plain:.2f} s", flush=True)
        for part in parts:
            if part == "scaling":
                short, long = (measure_seconds(run_one_case, scan, draw(n)) for n in (256, 2560))
                text = f"{short:.1f} s at 256 steps, and {long / short:.1f} times that at 2,560"
            else:
                seconds = measure_seconds(runs[part], scan, draw(options.steps))
                text = f"{seconds:.1f} s, or {seconds / plain:.0f} plain passes"
            print(f"  {part}: {text}", flush=True)


if __name__ == "__main__":
    main()

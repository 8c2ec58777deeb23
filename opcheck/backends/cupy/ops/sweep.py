"""One recurrent layer in one direction: a product and a cell for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opcheck.backends.cupy.arrays import view_or_copy, zeros
from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.formulas import Value, assign, evaluate
from opcheck.backends.cupy.ops.cells import Cell
from opcheck.backends.cupy.product import contract
from opcheck.backends.cupy.tensor import Tensor, empty

# h's gradient has three parts: from the output, through the hidden weight, and bypassing it.
_GRADIENT = "const T g = from_output + from_next + bypass"


def _apply_linear(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute out = x @ weight.T + bias."""
    leading, whole = (slice(None),) * (x.ndim - 1), slice(None)
    absent = (None,) * len(leading)
    right, added = weight[absent], bias and bias[(*absent, whole, None)]
    contract(out[(*leading, whole, None)], x[(*leading, None)], right, added)
    return out


def _sum_outer(g: Tensor, x: Tensor) -> Tensor:
    """Sum the outer products of g and x over all steps and samples: a weight's gradient."""
    total = empty((1, 1, g.shape[2], x.shape[2]), g.dtype)
    return contract(total, x[:, :, None], g[:, :, :, None])[0, 0]


def _split_gates(name: str, x: Tensor, count: int) -> dict[str, Tensor]:
    """Return a view of each gate by its name in the cell, with the steps on the first axis."""
    width = x.shape[2] // count
    return {f"{name}{n}": x[:, :, n * width : (n + 1) * width] for n in range(count)}


def _select_step(t: int, by_step: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k: x.strided(x.shape[1:], x.strides[1:], t * x.strides[0]) for k, x in by_step.items()}


@dataclass
class Sweep:
    """One direction of one layer. `live` says, by step and sample, if the sequence goes on.

    States stay as they are in the steps that a sequence lacks. With `live` None, none lacks any.
    """

    cell: Cell
    options: Mapping[str, float]
    live: Tensor | None
    backwards: bool

    def __call__(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        initial: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """Return the state h after each step, and then each final state."""
        return _Pass(self, x, weights, biases, initial).run()


class _Pass:
    """One call of a sweep. Its tensors are indexed by step, in the sweep's own order."""

    def __init__(
        self,
        sweep: Sweep,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        initial: Sequence[Tensor | None],
    ) -> None:
        self._cell, self._options = sweep.cell, sweep.options
        self._inputs = [x, *weights, *biases, *initial]
        self._order = slice(None, None, -1 if sweep.backwards else 1)
        self._x, self._biases, self._initial = x[self._order], biases, initial
        self._from_input, self._from_hidden, *projection = weights
        self._projection = next(iter(projection), None)
        self._live = {"live": sweep.live[self._order]} if sweep.live else {}
        gates, width = self._from_hidden.shape
        self._hidden = gates // self._cell.gates
        self._parts = [self._allocate_steps(gates), self._allocate_steps(gates)]
        self._h = self._allocate_steps(width, extra=1)
        self._c = self._allocate_steps(self._hidden, extra=1) if self._cell.has_memory else None
        self._out = self._allocate_steps(self._hidden) if self._projection else self._h[1:]
        self._read = _split_gates("x", self._parts[0], self._cell.gates) | self._live
        self._read |= _split_gates("h", self._parts[1], self._cell.gates)
        self._read |= {"c": self._c} if self._c else {}
        self._read |= {} if self._projection else {"h": self._h}

    def run(self) -> list[Tensor]:
        states = [state for state in (self._h, self._c) if state]
        for state, given in zip(states, self._initial, strict=True):
            assign("y = x", {"y": state[0]}, x=given or 0)
        self._forward()
        results = [self._h[1:][self._order], *(state[-1] for state in states)]
        return record_joint_vjp(results, self._inputs, self._backward)

    def _allocate_steps(self, width: int, extra: int = 0) -> Tensor:
        """Allocate a tensor that is indexed in the sweep's order, and stored in the input's."""
        steps, batch, _ = self._x.shape
        return empty((steps + extra, batch, width), self._x.dtype)[self._order]

    def _forward(self) -> None:
        cell, h = self._cell, self._h
        _apply_linear(self._x, self._from_input, self._parts[0], self._biases[0])
        idle = f"out = {0 if self._projection else 'h'}" + "; new_c = c" * cell.has_memory
        statements = self._guard_by_length(f"{cell.shared}; {cell.forward}", idle)
        written = {"out": self._out} | ({"new_c": self._c[1:]} if self._c else {})
        for t in range(self._x.shape[0]):
            _apply_linear(h[t], self._from_hidden, self._parts[1][t], self._biases[1])
            operands = _select_step(t, self._read)
            assign(statements, _select_step(t, written), **operands, **self._options)
            if self._projection:
                _apply_linear(self._out[t], self._projection, h[t + 1])
                if self._live:
                    carried = _select_step(t, self._live) | {"now": h[t + 1], "before": h[t]}
                    assign("h = live ? now : before", {"h": h[t + 1]}, **carried)

    def _backward(
        self, upstream: Tensor | None, to_h: Tensor | None, to_c: Tensor | None = None
    ) -> list[Tensor | None]:
        steps, batch, _ = self._x.shape
        cell, dtype, (gates, width) = self._cell, self._x.dtype, self._from_hidden.shape
        to_x_part = self._allocate_steps(gates)
        to_h_part = self._allocate_steps(gates) if cell.splits else to_x_part
        written = _split_gates("to_x", to_x_part, cell.gates)
        written |= _split_gates("to_h", to_h_part, cell.gates) if cell.splits else {}
        g_parts: dict[str, Value] = {"from_next": to_h or 0, "bypass": 0}
        upstream = (upstream or zeros((), dtype).broadcast((steps, batch, width)))[self._order]
        to_state, through = empty((batch, self._hidden), dtype), empty((batch, width), dtype)
        to_projected = self._allocate_steps(width) if self._projection else None
        statements = self._write_backward(list(written))
        to_new_c: Value = to_c or 0
        transposed = self._from_hidden.permute((1, 0))
        for t in reversed(range(steps)):
            g_parts["from_output"] = upstream[t]
            targets = _select_step(t, written) | {"to_state": to_state}
            given, bypass = g_parts, to_state
            if self._projection and to_projected:
                given, bypass = self._project_backward(
                    t, g_parts, to_projected[t], self._projection
                )
            elif cell.has_memory and self._live:
                bypass = targets["to_bypass"] = empty((batch, width), dtype)
            operands = _select_step(t, self._read) | given | {"to_new_c": to_new_c, **self._options}
            assign(statements, targets, **operands)
            carries = self._live or not cell.has_memory
            g_parts = {
                "from_next": _apply_linear(to_h_part[t], transposed, through),
                "bypass": bypass if carries else 0,
            }
            to_new_c = to_state

        to_input = None
        if requires_grad(self._inputs[0]):
            to_input = self._allocate_steps(self._x.shape[2])
            _apply_linear(to_x_part, self._from_input.permute((1, 0)), to_input)
            to_input = to_input[self._order]
        found = [to_input, _sum_outer(to_x_part, self._x), _sum_outer(to_h_part, self._h[:-1])]
        found += [_sum_outer(to_projected, self._out)] if to_projected else []
        for part in (to_x_part, to_h_part):  # the biases
            found.append(view_or_copy(part[self._order], (steps * batch, gates)))
        found.append(evaluate("from_next + bypass", dtype, **g_parts))
        return found + [to_state] * cell.has_memory

    def _project_backward(
        self, t: int, g_parts: Mapping[str, Value], to_projected: Tensor, projection: Tensor
    ) -> tuple[dict[str, Value], Tensor]:
        """Return the gradient of the cell's output, and the part that bypasses an idle step."""
        bypass, live = empty(to_projected.shape, to_projected.dtype), _select_step(t, self._live)
        assign(
            f"{_GRADIENT}; inner = live ? g : 0; outer = live ? 0 : g",
            {"inner": to_projected, "outer": bypass},
            **g_parts,
            live=live.get("live", 1),
        )
        g = empty((bypass.shape[0], self._hidden), bypass.dtype)
        _apply_linear(to_projected, projection.permute((1, 0)), g)
        return {"from_output": g, "from_next": 0, "bypass": 0}, bypass

    def _write_backward(self, gates: list[str]) -> str:
        cell = self._cell
        active, idle = f"{cell.shared}; {cell.backward}", " = ".join([*gates, "0"])
        idle += f"; to_state = {'to_new_c' if cell.has_memory else 'g'}"
        if cell.has_memory and self._live and not self._projection:
            active, idle = f"{active}; to_bypass = 0", f"{idle}; to_bypass = g"
        return f"{_GRADIENT}; {self._guard_by_length(active, idle)}"

    def _guard_by_length(self, active: str, idle: str) -> str:
        return f"if (live) {{ {active}; }} else {{ {idle}; }}" if self._live else active

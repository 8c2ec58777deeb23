"""One recurrent layer in one direction: a product and a cell for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opcheck.backends.cupy.arrays import view_or_copy, zeros
from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.formulas import Value, assign, evaluate
from opcheck.backends.cupy.ops.cells import Cell
from opcheck.backends.cupy.product import contract
from opcheck.backends.cupy.tensor import Tensor, empty

# h gets its gradient from three sides: the output, the hidden weight, and past that weight.
_GRADIENT = "const T g = from_output + from_next + past"


def _apply_linear(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = x @ weight.T + bias"""
    leading, whole = (slice(None),) * (x.ndim - 1), slice(None)
    absent = (None,) * len(leading)
    right, added = weight[absent], bias and bias[(*absent, whole, None)]
    contract(out[(*leading, whole, None)], x[(*leading, None)], right, added)
    return out


def _compute_weight_gradient(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of such a weight, over all steps and samples."""
    total = empty((1, 1, g.shape[2], x.shape[2]), g.dtype)
    return contract(total, x[:, :, None], g[:, :, :, None])[0, 0]


def _split_gates(name: str, x: Tensor, count: int) -> dict[str, Tensor]:
    """Each with the steps on its first axis."""
    width = x.shape[2] // count
    return {f"{name}{n}": x[:, :, n * width : (n + 1) * width] for n in range(count)}


def _select_step(t: int, by_step: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k: x.strided(x.shape[1:], x.strides[1:], t * x.strides[0]) for k, x in by_step.items()}


@dataclass
class Sweep:
    """live: by step and sample, whether the sequence goes on. If it is None, all do.

    States stay as they are in the steps that a sequence lacks.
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
        """The state h after each step, and then each final state."""
        return _Pass(self, x, weights, biases, initial).outputs()


class _Pass:
    """Its tensors are indexed by step in the order of the sweep."""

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
        self._turn = slice(None, None, -1 if sweep.backwards else 1)
        self._x, self._biases, self._initial = x[self._turn], biases, initial
        self._from_input, self._from_hidden, *projection = weights
        self._projection = next(iter(projection), None)
        self._live = {"live": sweep.live[self._turn]} if sweep.live else {}
        gates, width = self._from_hidden.shape
        self._hidden = gates // self._cell.gates
        self._parts = [self._by_step(gates), self._by_step(gates)]
        self._h = self._by_step(width, extra=1)
        self._c = self._by_step(self._hidden, extra=1) if self._cell.has_memory else None
        self._out = self._by_step(self._hidden) if self._projection else self._h[1:]
        self._read = _split_gates("x", self._parts[0], self._cell.gates) | self._live
        self._read |= _split_gates("h", self._parts[1], self._cell.gates)
        self._read |= {"c": self._c} if self._c else {}
        self._read |= {} if self._projection else {"h": self._h}

    def outputs(self) -> list[Tensor]:
        states = [state for state in (self._h, self._c) if state]
        for state, given in zip(states, self._initial, strict=True):
            assign("y = x", {"y": state[0]}, x=given or 0)
        self._forward()
        results = [self._h[1:][self._turn], *(state[-1] for state in states)]
        return record_joint_vjp(results, self._inputs, self._backward)

    def _by_step(self, width: int, extra: int = 0) -> Tensor:
        """In memory the steps lie as in the input."""
        steps, batch, _ = self._x.shape
        return empty((steps + extra, batch, width), self._x.dtype)[self._turn]

    def _forward(self) -> None:
        cell, h = self._cell, self._h
        _apply_linear(self._x, self._from_input, self._parts[0], self._biases[0])
        idle = f"out = {0 if self._projection else 'h'}" + "; new_c = c" * cell.has_memory
        statements = self._unless_idle(f"{cell.shared}; {cell.forward}", idle)
        written = {"out": self._out} | ({"new_c": self._c[1:]} if self._c else {})
        for t in range(self._x.shape[0]):
            _apply_linear(h[t], self._from_hidden, self._parts[1][t], self._biases[1])
            assign(
                statements, _select_step(t, written), **_select_step(t, self._read), **self._options
            )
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
        to_x_part = self._by_step(gates)
        to_h_part = self._by_step(gates) if cell.splits else to_x_part
        written = _split_gates("to_x", to_x_part, cell.gates)
        written |= _split_gates("to_h", to_h_part, cell.gates) if cell.splits else {}
        sides: dict[str, Value] = {"from_next": to_h or 0, "past": 0}
        upstream = (upstream or zeros((), dtype).broadcast((steps, batch, width)))[self._turn]
        to_state, through = empty((batch, self._hidden), dtype), empty((batch, width), dtype)
        to_projected = self._by_step(width) if self._projection else None
        statements = self._backward_statements(list(written))
        to_new_c: Value = to_c or 0
        turned = self._from_hidden.permute((1, 0))
        for t in reversed(range(steps)):
            sides["from_output"], targets = (
                upstream[t],
                _select_step(t, written) | {"to_state": to_state},
            )
            given, past = sides, to_state
            if self._projection and to_projected:
                given, past = self._through_projection(t, sides, to_projected[t], self._projection)
            elif cell.has_memory and self._live:
                past = targets["to_past"] = empty((batch, width), dtype)
            operands = _select_step(t, self._read) | given | {"to_new_c": to_new_c, **self._options}
            assign(statements, targets, **operands)
            carries = self._live or not cell.has_memory
            sides = {
                "from_next": _apply_linear(to_h_part[t], turned, through),
                "past": past if carries else 0,
            }
            to_new_c = to_state

        to_input = None
        if requires_grad(self._inputs[0]):
            to_input = self._by_step(self._x.shape[2])
            to_input = _apply_linear(to_x_part, self._from_input.permute((1, 0)), to_input)[
                self._turn
            ]
        found = [
            to_input,
            _compute_weight_gradient(to_x_part, self._x),
            _compute_weight_gradient(to_h_part, self._h[:-1]),
        ]
        found += [_compute_weight_gradient(to_projected, self._out)] if to_projected else []
        found += [
            view_or_copy(part[self._turn], (steps * batch, gates))
            for part in (to_x_part, to_h_part)
        ]
        found.append(evaluate("from_next + past", dtype, **sides))
        return found + [to_state] * cell.has_memory

    def _through_projection(
        self, t: int, sides: Mapping[str, Value], to_projected: Tensor, projection: Tensor
    ) -> tuple[dict[str, Value], Tensor]:
        """The gradient of the cell's output, and what passes the step by."""
        past, live = empty(to_projected.shape, to_projected.dtype), _select_step(t, self._live)
        assign(
            f"{_GRADIENT}; inner = live ? g : 0; outer = live ? 0 : g",
            {"inner": to_projected, "outer": past},
            **sides,
            live=live.get("live", 1),
        )
        g = empty((past.shape[0], self._hidden), past.dtype)
        _apply_linear(to_projected, projection.permute((1, 0)), g)
        return {"from_output": g, "from_next": 0, "past": 0}, past

    def _backward_statements(self, gates: list[str]) -> str:
        cell = self._cell
        active, idle = f"{cell.shared}; {cell.backward}", " = ".join([*gates, "0"])
        idle += f"; to_state = {'to_new_c' if cell.has_memory else 'g'}"
        if cell.has_memory and self._live and not self._projection:
            active, idle = f"{active}; to_past = 0", f"{idle}; to_past = g"
        return f"{_GRADIENT}; {self._unless_idle(active, idle)}"

    def _unless_idle(self, active: str, idle: str) -> str:
        return f"if (live) {{ {active}; }} else {{ {idle}; }}" if self._live else active

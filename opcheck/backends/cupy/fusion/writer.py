"""Writes the C++ for one element of a value or of its gradient.

Both gather, so that no two threads write to one place: a value from the operands that it is made
of, and a gradient from the steps that use its value.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opcheck.backends.cupy.fusion.program import Formula, Program, Reshape, Slice, Step
from opcheck.core.graph import Value

# An element's place along each axis, as C++.
Index = tuple[str, ...]
# Maps the number of one of the kernel's tensors, and an index, to the C++ that reads the element.
Load = Callable[[int, Index], str]


class Table(dict[Hashable, tuple[str, Any]]):
    """Numbers that the kernel gets as arguments, so that its code serves other sizes too."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def name(self, key: Hashable, number: float) -> str:
        return self.setdefault(key, (self._pattern.format(len(self)), number))[0]


class Writer:
    """Writes the lines of one kernel's body.

    `inputs` and `seeds` number the tensors that hold a value and a part of its gradient.
    `numbers` is None in an elementwise kernel, where every index is empty.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[Value, int],
        seeds: Mapping[Value, int],
        load: Load,
        scalars: Table,
        numbers: Table | None,
    ) -> None:
        self._program, self._inputs, self._seeds = program, inputs, seeds
        self._load, self._scalars, self._numbers = load, scalars, numbers
        self._live = program.find_upstream(set(seeds))
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._loops, self.lines = 0, list[str]()
        # The most terms that one outer loop adds up.
        self.terms = 1

    def write_value(self, x: Value, index: Index) -> str:
        if (x, index) not in self._known:
            step = self._program.steps.get(x)
            if step is None:
                found = self._let("T", self._load(self._inputs[x], index))
            elif isinstance(step, Formula):
                found = self._evaluate(step, step.term.expressions[0], index)
            else:
                found = self.write_value(step.source, self._index_source(step, index))
            if step and x in self._program.shared:
                # A factor that the compiler cannot see keeps a product from being contracted into
                # one use and rounded for another, which would make `x - x` differ from zero.
                found = self._let("T", f"{found} * {self._scalars.name('one', 1)}")
            self._known[x, index] = found
        return self._known[x, index]

    def write_gradient(self, x: Value, index: Index) -> str:
        """Write this lane's share of an element's gradient, and return its variable.

        The lanes divide the outer loops among them, and the first adds all else.
        """
        key = ("gradient", x, index, bool(self._loops))
        if key not in self._known:
            total = self._let("T", "0", mutable=True)
            for step in self._program.steps.values():
                for source, slope in self._program.list_slopes(step):
                    if source == x and step.result in self._live:
                        with self._for_each_use(step, x, index) as at:
                            g = self.write_gradient(step.result, at)
                            g = self._evaluate(step, slope, at, g) if slope != "g" else g
                            self.lines.append(f"{total} += {g};")
            if x in self._seeds:  # last, so that terms which cancel do not take its bits with them
                guard = "if (lane == 0) " if self._numbers is not None and not self._loops else ""
                self.lines.append(f"{guard}{total} += {self._load(self._seeds[x], index)};")
            self._known[key] = total
        return self._known[key]

    def unravel(self, flat: str, x: Value, axes: Sequence[int] | None = None) -> Index:
        """Turn a flat position along `axes` into an index, which is zero on the other axes."""
        long = [axis for axis in (range(x.ndim) if axes is None else axes) if x.shape[axis] != 1]
        index = ["0"] * x.ndim
        for axis in reversed(long[1:]):
            index[axis] = self._let("int64", f"{flat} % {self._name_size(x, axis)}")
            flat = self._let("int64", f"{flat} / {self._name_size(x, axis)}")
        for axis in long[:1]:
            index[axis] = flat
        return tuple(index)

    def _evaluate(self, step: Step, expression: str, index: Index, g: str = "0") -> str:
        assert isinstance(step, Formula)
        names = {"g": g}
        for name, x in step.term.operands.items():
            if isinstance(x, Value):
                names[name] = self.write_value(x, self._index_operand(x, index))
            else:
                names[name] = self._scalars.name((step.result, name), x)
        bound = ", ".join(f"{name} = {text}" for name, text in names.items())
        result = self._let("T", "0", mutable=True)
        self.lines.append(f"{{ [[maybe_unused]] const T {bound}; {result} = {expression}; }}")
        return result

    def _index_operand(self, x: Value, index: Index) -> Index:
        own = index[len(index) - x.ndim :] if index else ()
        return tuple("0" if n == 1 else place for n, place in zip(x.shape, own, strict=False))

    def _index_source(self, step: Slice | Reshape, index: Index) -> Index:
        if isinstance(step, Reshape):
            return self.unravel(self._ravel(step.result, index), step.source)
        return tuple(
            self._let("int64", "{} + {} * {}".format(*self._name_start_and_step(step, axis), place))
            if self._is_cut(step, axis)
            else place
            for axis, place in enumerate(index)
        )

    @contextmanager
    def _for_each_use(self, step: Step, x: Value, index: Index) -> Iterator[Index]:
        """Repeat the enclosed code for each element of the step's result that uses this one."""
        y = step.result
        if isinstance(step, Reshape):
            yield self.unravel(self._ravel(x, index), y)
        elif isinstance(step, Slice):
            at, tests = list(index), ["true"]
            for axis in filter(lambda axis: self._is_cut(step, axis), range(y.ndim)):
                start, stride = self._name_start_and_step(step, axis)
                gap = self._let("int64", f"{index[axis]} - {start}")
                at[axis] = self._let("int64", f"{gap} / {stride}")
                tests += [
                    f"{gap} % {stride} == 0",
                    f"uint64({at[axis]}) < {self._name_size(y, axis)}",
                ]
            with self._scope(f"if ({' && '.join(tests)})"):
                yield tuple(at)
        elif x.shape == y.shape or self._numbers is None:
            yield index
        else:
            padded, index = (1,) * (y.ndim - x.ndim) + x.shape, ("0",) * (y.ndim - x.ndim) + index
            axes = [axis for axis, n in enumerate(padded) if n != y.shape[axis]]
            with self._loop(y, axes) as moving:
                yield tuple(moving[a] if a in axes else place for a, place in enumerate(index))

    @contextmanager
    def _loop(self, y: Value, axes: Sequence[int]) -> Iterator[Index]:
        assert self._numbers is not None
        terms, turn = math.prod(y.shape[axis] for axis in axes), f"v{len(self.lines)}"
        first, stride = ("0", "1") if self._loops else ("lane", "lanes")
        self.terms = self.terms if self._loops else max(self.terms, terms)
        count = self._numbers.name(("terms", y, *axes), terms)
        self._loops += 1
        with self._scope(f"for (int64 {turn} = {first}; {turn} < {count}; {turn} += {stride})"):
            yield self.unravel(turn, y, axes)
        self._loops -= 1

    @contextmanager
    def _scope(self, opening: str) -> Iterator[None]:
        self.lines.append(f"{opening} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append("}")

    def _let(self, kind: str, expression: str, mutable: bool = False) -> str:
        if not mutable and expression in self._known:
            return self._known[expression]
        name = f"v{len(self.lines)}"
        self.lines.append(f"{kind} {name} = {expression};")
        if not mutable:
            self._known[expression] = name
        return name

    def _ravel(self, x: Value, index: Index) -> str:
        flat = "0"
        for axis, place in enumerate(index):
            if x.shape[axis] != 1:
                flat = place if flat == "0" else f"({flat} * {self._name_size(x, axis)} + {place})"
        return self._let("int64", flat)

    def _is_cut(self, step: Slice, axis: int) -> bool:
        return step.picked[axis] != range(step.source.shape[axis])

    def _name_size(self, x: Value, axis: int) -> str:
        assert self._numbers is not None
        return self._numbers.name(("size", x, axis), x.shape[axis])

    def _name_start_and_step(self, step: Slice, axis: int) -> tuple[str, str]:
        assert self._numbers is not None
        picked, name = step.picked[axis], self._numbers.name
        start = name(("start", step.result, axis), picked.start)
        return start, name(("step", step.result, axis), picked.step)

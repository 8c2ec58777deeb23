"""The recurrent cells, as C++ statements.

x0, x1, ... are the input's part of each gate, and h0, h1, ... the hidden state's. A step maps the
states h and c to `out` and `new_c`, whose gradients are g and to_new_c. The backward step writes
to_x0, ..., then to_h0, ... if those differ, and `to_state`: the gradient of c, or else the part of
h's gradient that does not go through the hidden weight.
"""

from typing import NamedTuple


class Cell(NamedTuple):
    """A cell's code, of which `shared` opens both passes. `splits`: to_h0, ... are written."""

    gates: int
    shared: str
    forward: str
    backward: str
    splits: bool = False
    has_memory: bool = False


TANH = Cell(1, "const T y = tanh(x0 + h0)", "out = y", "to_x0 = g * (1 - y * y); to_state = 0")
RELU = Cell(
    1, "const T y = x0 + h0", "out = larger(y, T(0))", "to_x0 = y > 0 ? g : 0; to_state = 0"
)
GRU = Cell(
    3,
    "const T reset = sigmoid(x0 + h0), keep = sigmoid(x1 + h1), fresh = tanh(x2 + reset * h2)",
    "out = fresh + keep * (h - fresh)",
    """to_x2 = g * (1 - keep) * (1 - fresh * fresh);
    to_h2 = to_x2 * reset;
    to_h1 = to_x1 = g * (h - fresh) * keep * (1 - keep);
    to_h0 = to_x0 = to_x2 * h2 * reset * (1 - reset);
    to_state = g * keep""",
    splits=True,
)


def build_lstm(clips: bool, clips_nan: bool) -> Cell:
    """Build the LSTM cell, which may clip its state to the operands `low` and `high`."""
    clipped = f"clamp({'sum != sum ? low : sum' if clips_nan else 'sum'}, low, high)"
    return Cell(
        4,
        f"""const T write = sigmoid(x0 + h0), forget = sigmoid(x1 + h1), fresh = tanh(x2 + h2);
    const T read = sigmoid(x3 + h3), sum = forget * c + write * fresh;
    const T memory = {clipped if clips else "sum"}, shown = tanh(memory)""",
        "out = read * shown; new_c = memory",
        f"""const T to_memory = to_new_c + g * read * (1 - shown * shown);
    const T to_sum = {"sum == memory ? to_memory : 0" if clips else "to_memory"};
    to_x0 = to_sum * fresh * write * (1 - write);
    to_x1 = to_sum * c * forget * (1 - forget);
    to_x2 = to_sum * write * (1 - fresh * fresh);
    to_x3 = g * shown * read * (1 - read);
    to_state = to_sum * forget""",
        has_memory=True,
    )

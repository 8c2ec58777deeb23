"""What the quantising steps of a reference and the judge agree on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum

# The packing of an integer that holds 4-bit codes of an unknown format.
NIBBLES = "nibbles"


class CodeChoice(Enum):
    """How a quantising step picks the codes of values that were rounded to 16 bits.

    WIDE: the noise is amplified, so that some sample takes each code that a sound kernel might.
    CLOSE: about as many codes flip as in a sound kernel.
    FARTHER: each value that lies clear of a boundary takes its farther neighbour, in every row.
    """

    WIDE, CLOSE, FARTHER = range(3)


code_choice = ContextVar("code_choice", default=CodeChoice.WIDE)


@contextmanager
def choosing_codes(choice: CodeChoice) -> Iterator[None]:
    token = code_choice.set(choice)
    try:
        yield
    finally:
        code_choice.reset(token)

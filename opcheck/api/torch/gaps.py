"""What `check_model` could not judge, and which of that the user has said to skip."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from opcheck.api.torch.recording import Layer, name_function
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

_FEW_LAYERS = 3


@dataclass(frozen=True)
class Gap:
    """A call, or a part of one, that was not judged.

    why: the reason, and then what would get it judged.
    """

    name: str
    layers: Sequence[Layer]
    why: str

    @property
    def subject(self) -> str:
        return f"{self.name} in {name_layers(layer.name for layer in self.layers)}"


class Skips:
    """The entries of `skip=`: functions, layers, modules' classes, or "function in layer"."""

    def __init__(self, entries: object) -> None:
        listed = [entries] if isinstance(entries, str) or callable(entries) else entries
        if not (isinstance(listed, Collection) and all(map(_is_name, listed))):
            raise UsageError("skip= takes names or classes, such as ['dropout', MyFunction]")
        self.names = [x if isinstance(x, str) else name_function(x) for x in listed]

    def split(
        self, names: Iterable[str], layers: Iterable[Layer]
    ) -> tuple[list[Layer], list[Layer]]:
        """Return the layers where a call with any of these names is checked, and the others."""
        own, entries = set(names), set(self.names)
        kept, skipped = list[Layer](), list[Layer]()
        for layer in layers:
            words = own | layer.lineage | {f"{name} in {layer.name}" for name in own}
            (skipped if words & entries else kept).append(layer)
        return kept, skipped

    def suggest(self, gaps: Iterable[Gap], judged: Collection[str]) -> str:
        """Return the argument that accepts these gaps, and keeps the calls that were judged."""
        entries = list(self.names)
        for gap in gaps:
            places = [f"{gap.name} in {layer.name}" for layer in gap.layers]
            entries += places if gap.name in judged else [gap.name]
        return f"skip={list(dict.fromkeys(entries))!r}"


def name_layers(names: Iterable[str]) -> str:
    return abbreviate(list(dict.fromkeys(names)), _FEW_LAYERS)


def _is_name(entry: object) -> bool:
    return isinstance(entry, str) or hasattr(entry, "__name__") or "::" in name_function(entry)

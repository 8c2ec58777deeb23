"""What `check_model` could not judge, and which of that the user has said to skip."""

from collections.abc import Collection, Iterable, Sequence

from opcheck.api.torch.recording import Layer, name_function
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

_FEW_LAYERS = 3


class Gaps:
    """The calls, or parts of calls, that were not judged.

    skip: functions, layers, modules' classes, or "function in layer".
    not_run: the reason for each gap, skipped or not.
    complaints: a line for each gap that `skip` does not excuse.
    """

    def __init__(self, skip: object) -> None:
        entries = [skip] if isinstance(skip, str) or callable(skip) else skip
        if not (isinstance(entries, Collection) and all(map(_is_name, entries))):
            raise UsageError("skip= takes names or classes, such as ['dropout', MyFunction]")
        self._skip = [x if isinstance(x, str) else name_function(x) for x in entries]
        self._unexcused: list[tuple[str, Layer]] = []
        self.not_run: dict[str, str] = {}
        self.complaints: list[str] = []

    def drop_skipped(self, name: str, aliases: set[str], layers: Sequence[Layer]) -> list[Layer]:
        """Return the layers in which a call is to be checked, and note the others."""
        kept, skipped, names = list[Layer](), list[Layer](), {name, *aliases}
        for layer in layers:
            words = names | layer.lineage | {f"{each} in {layer.name}" for each in names}
            (kept if words.isdisjoint(self._skip) else skipped).append(layer)
        if skipped:
            self.not_run[_name_call(name, skipped)] = "it is in skip="
        return kept

    def add(self, name: str, layers: Sequence[Layer], why: str) -> None:
        """Note a gap. why: the reason, and then what would get it judged."""
        if kept := self.drop_skipped(name, set(), layers):
            self._unexcused += [(name, layer) for layer in kept]
            self.not_run[_name_call(name, kept)] = why
            self.complaints.append(f"not checked: {_name_call(name, kept)}: {why}")

    def suggest_skip(self, judged: Collection[str]) -> str:
        """Return the argument that accepts all gaps, and keeps the calls that were judged."""
        added = [
            f"{name} in {layer.name}" if name in judged else name for name, layer in self._unexcused
        ]
        return f"skip={list(dict.fromkeys(self._skip + added))!r}"


def name_layers(names: Iterable[str]) -> str:
    return abbreviate(list(dict.fromkeys(names)), _FEW_LAYERS)


def _name_call(name: str, layers: Iterable[Layer]) -> str:
    return f"{name} in {name_layers(layer.name for layer in layers)}"


def _is_name(entry: object) -> bool:
    return isinstance(entry, str) or hasattr(entry, "__name__") or "::" in name_function(entry)

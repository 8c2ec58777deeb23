"""Reads and edits Python source, keeping its layout and comments."""

import ast
import symtable
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

Edit = tuple[Any, Any, str]


class Module(NamedTuple):
    """bindings: for each global name, the first statement that binds it."""

    text: str
    tree: ast.Module
    bindings: dict[str, ast.stmt]

    def text_of(self, node: ast.stmt | ast.expr) -> str:
        if isinstance(node, ast.expr):
            return str(ast.get_source_segment(self.text, node))
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        return textwrap.dedent("\n".join(self.text.split("\n")[first - 1 : node.end_lineno]))

    def attached_to(self, name: str) -> Iterator[ast.stmt]:
        """The statements that call a method of a global, as `@f.defjvp` and `f.defvjp(g)` do."""
        for statement in self.tree.body:
            is_call = isinstance(statement, ast.Expr)
            heads = [statement] if is_call else getattr(statement, "decorator_list", [])
            if any(ast.unparse(head).startswith(f"{name}.") for head in heads):
                yield statement


@cache
def module_named(name: str) -> Module:
    """It is not imported."""
    spec = find_spec(name)
    assert spec is not None
    text = Path(str(spec.origin)).read_text(encoding="utf-8")
    tree, bindings = ast.parse(text), dict[str, ast.stmt]()
    for statement in _top_level(tree.body):
        for bound in _bound_by(statement):
            bindings.setdefault(bound, statement)
    return Module(text, tree, bindings)


def without_annotations(text: str) -> str:
    """They would bring in names that nothing else needs. A class's fields keep theirs."""
    tree, edits = ast.parse(text), list[Edit]()
    fields = {s for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for s in node.body}
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and node.value and node not in fields:
            edits.append((_end(node.target), _end(node.annotation), ""))
        if not isinstance(node, ast.FunctionDef):
            continue
        a, ordered = node.args, [*node.args.posonlyargs, *node.args.args]
        defaults: dict[ast.arg, ast.expr | None] = dict(
            zip(a.kwonlyargs, a.kw_defaults, strict=True)
        )
        defaults |= zip(reversed(ordered), reversed(a.defaults), strict=False)
        for arg in filter(None, (*ordered, a.vararg, *a.kwonlyargs, a.kwarg)):
            default = defaults.get(arg)
            end, sign = (_start(default), "=") if default else (_end(arg), "")
            edits.append((_start(arg), end, arg.arg + sign))
        if node.returns:
            line, column = _start(node.returns)
            edits.append(((line, column - len(" -> ")), _end(node.returns), ""))
    return _edited(text, edits)


def with_globals(text: str, renamed: Callable[[str, str | None], tuple[str, bool]]) -> str:
    """renamed: gives the new text for a name or for it and its attribute, and whether for both."""
    tree, edits = ast.parse(text), list[Edit]()
    used = {symbol.get_name() for symbol in _symbols(text) if symbol.is_global()}
    owners = {node.value: node for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in used:
            owner = owners.get(node)
            new, is_for_both = renamed(node.id, owner.attr if owner else None)
            edits.append((_start(node), _end(owner if owner and is_for_both else node), new))
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            keyword = "def " if isinstance(node, ast.FunctionDef) else "class "
            end = node.lineno, len((keyword + node.name).encode())
            edits.append((_start(node), end, keyword + renamed(node.name, None)[0]))
    return _edited(text, edits)


def locals_in(text: str) -> set[str]:
    return {symbol.get_name() for symbol in _symbols(text) if not symbol.is_global()}


def _top_level(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        is_nested = isinstance(statement, ast.If | ast.Try)
        yield from _top_level(statement.body) if is_nested else [statement]  # type: ignore[attr-defined]


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", ast.Pass())]
    return [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]


def _symbols(text: str) -> Iterator[symtable.Symbol]:
    tables = [symtable.symtable(text, "", "exec")]
    for table in tables:
        tables += table.get_children()
        yield from table.get_symbols()


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _edited(text: str, edits: list[Edit]) -> str:
    """A position is a line, and a number of bytes into it."""
    data = text.encode()
    starts = [0, 0, *accumulate(len(line) + 1 for line in data.split(b"\n"))]
    for (line, column), (last, end), new in sorted(edits, reverse=True):
        data = data[: starts[line] + column] + new.encode() + data[starts[last] + end :]
    return data.decode()

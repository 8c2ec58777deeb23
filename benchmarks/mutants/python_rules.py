"""The rules that edit Python kernels, by their syntax trees."""

import ast
from collections.abc import Iterator
from copy import copy
from typing import Any

from benchmarks.mutants.record import Edit

_OPERATORS: dict[type, tuple[type, ...]] = {
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.FloorDiv: (ast.Mod,),
    ast.Mod: (ast.FloorDiv,),
    ast.Pow: (ast.Mult,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
}
_COMPARISONS = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_BOUNDS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_METHODS = {
    **{"amax": "amin", "amin": "amax", "maximum": "minimum", "minimum": "maximum", "sum": "mean"},
    **{"mean": "sum", "exp": "exp2", "exp2": "exp", "log": "log2", "log2": "log", "all": "any"},
    **{"any": "all", "floor": "trunc", "ceil": "floor", "round": "floor", "rsqrt": "sqrt"},
    **{"tril": "triu", "triu": "tril", "add_": "sub_", "sub_": "add_", "trunc": "floor"},
}
# Methods that keep a tensor's shape, by the rule that drops them.
_DROPPED = {
    "bound": ("clamp", "where", "masked_fill", "nan_to_num", "tril", "triu"),
    "operator": ("abs", "square", "sqrt"),
    "index": ("flip", "roll"),
    "type": ("to", "double", "float", "long"),
    "statement": ("detach", "clone", "contiguous"),
}
_Change = tuple[str, ast.AST, str]


def list_edits(file: str, text: str, left_alone: tuple[str, ...] = ()) -> Iterator[Edit]:
    """Edit the functions at the top of a module, but those that are named in `left_alone`."""
    lines = text.splitlines(keepends=True)

    def column(line: int, offset: int) -> int:
        return len(lines[line - 1].encode()[:offset].decode())

    for function in ast.parse(text).body:
        if not isinstance(function, ast.FunctionDef) or function.decorator_list:
            continue
        for node in () if function.name in left_alone else _walk(function):
            old: Any
            for rule, old, new in _change(node):
                start, end = (
                    column(old.lineno, old.col_offset),
                    column(old.end_lineno, old.end_col_offset),
                )
                held = "".join(lines[old.lineno - 1 : old.end_lineno - 1])
                held = (held + lines[old.end_lineno - 1][:end])[start:]
                new = f"({new})" if isinstance(old, ast.expr) else new
                yield Edit(rule, file, old.lineno, start, held, new)


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Leave out annotations, texts, refusals of calls, and what makes a loop end."""
    is_refusal = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
    if is_refusal or isinstance(node, ast.arg | ast.JoinedStr | ast.Raise | ast.While):
        return
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in ("annotation", "returns"):
                yield from _walk(child)


def _with(node: Any, **fields: Any) -> str:
    changed = copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _change(node: ast.AST) -> Iterator[_Change]:
    text = ast.unparse
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op):
            for other in _OPERATORS.get(type(op), ()):
                yield "operator", node, _with(node, op=other())
        case ast.UnaryOp(operand=operand) if not isinstance(operand, ast.Constant):
            yield "operator", node, text(operand)
        case ast.Compare(ops=[op]):
            for rule, table in (("operator", _COMPARISONS), ("bound", _BOUNDS)):
                if comparison := table.get(type(op)):
                    yield rule, node, _with(node, ops=[comparison()])
        case ast.Constant(value=bool(value)):
            yield "constant", node, str(not value)
        case ast.Constant(value=int(value)):
            yield from (("constant", node, str(value + step)) for step in (1, -1))
        case ast.Constant(value=float(value)):
            for number in (value * 1.01, value * 2) if value else (1e-3,):
                yield "constant", node, repr(number)
        case ast.Attribute(value=ast.Name(id="math"), attr="inf"):
            yield from (("constant", node, other) for other in ("1e4", "0.0"))
        case ast.Slice():
            for end in filter(None, (node.lower, node.upper)):
                yield from (("bound", end, f"({text(end)}) {sign} 1") for sign in "+-")
        case ast.Subscript(slice=index, ctx=ast.Load()):
            if isinstance(index, ast.Constant | ast.UnaryOp) and text(index) != "None":
                yield "index", index, "1" if text(index) == "0" else "0"
            elif isinstance(index, ast.Name):
                yield "index", index, f"{index.id} - 1"
        case ast.Call():
            yield from _change_call(node)
        case ast.IfExp():
            yield "statement", node, text(node.body)
            yield "statement", node, text(node.orelse)
        case ast.If(orelse=[]):
            yield "statement", node.test, "False"
    match node:
        case ast.AugAssign() | ast.Expr(value=ast.Call()) | ast.Assign(targets=[ast.Subscript()]):
            yield "statement", node, "pass"
        case ast.Assign(targets=[ast.Name(id=name)], value=source):
            if any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(source)):
                yield "statement", node, "pass"
        case ast.BinOp(left=left, right=right):
            if isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
                yield "statement", node, text(left)
            if isinstance(left, ast.Name) and isinstance(right, ast.Name) and left.id != right.id:
                yield "index", right, left.id


def _change_call(node: ast.Call) -> Iterator[_Change]:
    text = ast.unparse
    match node.func:
        case ast.Name(id="wide" | "_widen") if node.args:
            yield "type", node, text(node.args[0])
            yield "type", node, f"{text(node.args[0])}.float()"
            yield "type", node, f"(lambda x: x.half().to(x.dtype))({text(node)})"
        case ast.Name(id="max" | "min") if len(node.args) == 2:
            yield "bound", node, text(node.args[0])
        case ast.Name(id="range") | ast.Attribute(attr="arange") if node.args:
            last = node.args[min(len(node.args) - 1, 1)]
            yield "bound", last, f"({text(last)}) - 1"
        case ast.Attribute(value=owner, attr=method):
            if other := _METHODS.get(method):
                yield "operator", node.func, _with(node.func, attr=other)
            if text(owner) not in ("torch", "F", "math", "np"):
                yield from (
                    (rule, node, text(owner)) for rule, own in _DROPPED.items() if method in own
                )
                if method in ("expm1", "log1p"):
                    form = "{}.exp() - 1" if method == "expm1" else "(1 + {}).log()"
                    yield "operator", node, form.format(f"({text(owner)})")
                if method in ("sum", "mean", "cumsum", "exp", "exp2", "rsqrt", "sigmoid"):
                    yield "type", node, f"(lambda x: x.half().to(x.dtype))({text(node)})"

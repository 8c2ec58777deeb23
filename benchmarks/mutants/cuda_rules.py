"""The rules that edit CUDA C++. They lean on its format: spaces round each binary operator."""

import re
from collections.abc import Callable, Iterator

from benchmarks.mutants.record import Edit

Replacement = str | Callable[[re.Match[str]], str]
_PARENS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_OPERAND = rf"(?:[\w.]|\[[^\[\]]*\]|{_PARENS})+"
_ARGUMENT = rf"(?:[^(),]|{_PARENS})+"
_TYPES = r"(?:T|S|W|Wide<S>|int|int64|unsigned|float|double|bool|auto|Span|Place)"
_OPERATORS = {"+": "-", "-": "+", "*": "+/", "/": "*", "%": "/", "&": "|", "|": "&", "^": "|"}
_SWAPS = {
    **{"&&": "||", "||": "&&", "==": "!=", "!=": "==", "<<": ">>", ">>": "<<"},
    **{"+=": "=", "-=": "+=", "*=": "="},
}
_FUNCTIONS = {
    "larger": ("smaller", "fmax"),
    "smaller": ("larger", "fmin"),
    "rint": ("round", "trunc"),
    "floor": ("trunc",),
    "ceil": ("rint",),
    "trunc": ("floor",),
    "round": ("rint",),
    "fabs": ("",),
    "exp": ("exp2",),
    "log": ("log2",),
    "sin": ("cos",),
    "cos": ("sin",),
    "rsqrt": ("sqrt",),
    "sqrt": ("rsqrt",),
    "square": ("",),
}

RULES: dict[str, list[tuple[str, Replacement]]] = {
    "operator": [
        *((rf"(?<= ){re.escape(a)}(?=\s)", b) for a, others in _OPERATORS.items() for b in others),
        *((rf"(?<= ){re.escape(a)}(?=\s)", b) for a, b in _SWAPS.items()),
        *((rf"\b{a}(?=\()", b) for a, others in _FUNCTIONS.items() for b in others),
        (r"(?<=[ (])[-!](?=[A-Za-z(])", ""),
        (rf"\bexpm1({_PARENS})", r"(exp\1 - 1)"),
        (rf"\blog1p({_PARENS})", r"log(1 + \1)"),
    ],
    "constant": [
        (r"(?<![\w.])\d+(?![\w.])", lambda m: str(int(m[0]) + 1)),
        (r"(?<![\w.])[1-9]\d*(?![\w.])", lambda m: str(int(m[0]) - 1)),
        (r"(?<![\w.])\d+\.\d*(?:e-?\d+)?", lambda m: repr(float(m[0]) * 1.01)),
        (r"(?<![\w.])\d+\.\d{5,}", lambda m: f"{float(m[0]):.4g}"),
        (r"\b(?:WARP|THREADS|SIDE|DEPTH|PART|GROUP|SPAN|BLOCK)\b(?! =)", r"(\g<0> / 2)"),
        (r"\btrue\b", "false"),
        (r"\bfalse\b", "true"),
        (r"infinity<([\w<>]+)>\(\)", r"\1(0)"),
        (r"infinity<([\w<>]+)>\(\)", r"\1(1e4)"),
    ],
    "bound": [
        *((rf"(?<= ){a}(?= )", b) for a, b in (("<", "<="), ("<=", "<"), (">", ">="), (">=", ">"))),
        (r"(?<= )(?:<|>=)(?= )", r"+ 1 \g<0>"),
        (rf"\b(?:smaller|larger|fmax|fmin)(?:<\w+>)?\(({_ARGUMENT}), ({_ARGUMENT})\)", r"(\1)"),
        (rf" (?:&&|\|\|) !?{_OPERAND}(?: (?:[<>]=?|[!=]=) {_OPERAND})?(?=[);,]| [?&|])", ""),
        (rf"(?<=\bif ){_PARENS}(?! (?:return|continue|break|__trap))", "(true)"),
    ],
    "index": [
        (r"(?<=\[)[^\[\]\n&]*[a-z][^\[\]\n]*(?=\])", "0"),
        (r"(?<=\[)[^\[\]\n&]*[a-z][^\[\]\n]*(?=\])", r"(\g<0>) + 1"),
        (r" \* [\w.\[\]]*(?:step|stride)s?\b(?:\[\w+\])*", ""),
        (rf" \+ {_OPERAND}(?: \* {_OPERAND})*(?=[\]);,]| [-+])", ""),
        (r"\bblockIdx\.[xy]\b", "0u"),
    ],
    "type": [
        (r"\b(?:int64|int|unsigned)(?= \w+ = )", "int16"),
        (r"\b(?:int64|int|unsigned)(?= \w+ = )", "uint8"),
        (r"\bint(?:64)?(?= \w+ = )", "unsigned"),
        (r"\b(?:double|T|Wide<S>)(?= \w+ = |\()", "float"),
        (r"(?<=const )(T|float) (\w+) = ([^;,]+);", r"\1 \2 = widened(convert<float16>(\3));"),
        (rf"(?<=\+= )({_ARGUMENT}?);", r"widened(convert<float16>(\1));"),
    ],
    "barrier": [(rf"\b(?:__sync\w+|await_\w+|\w*fence\w*|keep_order)(?:<[^>]*>)?{_PARENS};", ";")],
    "statement": [
        (rf"\bif {_PARENS} (?:return|continue|break);", ";"),
        (
            rf"(?:^ *|(?<=\) )|(?<=else ))(?!return|if|for|else|while|UNROLL|__sync|await_|static_)"
            rf"\*?{_OPERAND}(?: [-+*|]?= [^;{{}}]+|(?<=\)));",
            ";",
        ),
    ],
}
# A formula is one statement, whose operands have no indices and no types.
_FORMULA_RULES: dict[str, list[tuple[str, Replacement]]] = {
    "type": [
        (r"(?<= = )[^{};]*[-+*/(][^{};]*$", r"float(\g<0>)"),
        (rf"\b[a-z]\w*{_PARENS}", r"T(widened(convert<float16>(\g<0>)))"),
    ],
    "statement": [(r"^[^{}]* [-+*]= [^{}]*$", ""), (rf" [*/] {_OPERAND}", "")],
}
# Comments, strings, the preprocessor, declarations, and what makes a loop end.
_LEFT_ALONE = re.compile(
    "|".join(
        [
            r'//.*|^#.*|"[^"\n]*"',
            r"\b(?:static_assert|asm|using)\b[^;]*;",
            rf"\b(?:KERNEL|__launch_bounds__|alignas){_PARENS}",
            r"\btemplate <[^>]*>",
            rf"\b{_TYPES}[*& ]+(?:\(&\w+\)|\w+)(?:\[[^\]]*\])+",
            rf"\bwhile {_PARENS}[^;]*;",
            rf"(?<=; )(?:[^;()\n]|{_PARENS})*\)(?= |$)",
            rf"(?<=for \(){_TYPES}",
        ]
    ),
    re.MULTILINE,
)


def list_edits(file: str, text: str, is_formula: bool = False) -> Iterator[Edit]:
    is_barred = bytearray(len(text) + 1)
    for match in _LEFT_ALONE.finditer(text):
        is_barred[match.start() : match.end()] = b"\1" * len(match[0])
    for rule, patterns in (RULES | (_FORMULA_RULES if is_formula else {})).items():
        for pattern, replacement in patterns:
            for match in re.finditer(pattern, text, re.MULTILINE):
                if not any(is_barred[match.start() : match.end()]):
                    new = replacement(match) if callable(replacement) else match.expand(replacement)
                    yield Edit.at(rule, file, text, *match.span(), new)
    for start, end, new in _swap_names(text):
        if not any(is_barred[start:end]):
            yield Edit.at("index", file, text, start, end, new)


def _swap_names(text: str) -> Iterator[tuple[int, int, str]]:
    """Read, in place of one variable, the next one in the same expression."""
    for expression in re.finditer(r"(?:= |return )[^;\n]+", text):
        variables = re.finditer(r"(?<![\w.<])[a-z][\w.]*(?![\w.(<\[>:]| =\s| \w)", expression[0])
        for one, other in zip(found := list(variables), found[1:], strict=False):
            if one[0] != other[0] and "return" not in (one[0], other[0]):
                yield expression.start() + one.start(), expression.start() + one.end(), other[0]

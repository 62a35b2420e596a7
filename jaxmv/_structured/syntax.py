"""lavaan's text for measurement models (Rosseel, 2012), read and written. It is parsed, and never evaluated."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._input.checks import plain
from .._model.parameter_table import FIXED, INTERCEPT, THRESHOLD, ParameterTable, Row

Modifier = tuple[float | str | None, ...]
"""A fixed value, a label, or None for NA, which frees: one for all groups, or one for each."""

_TOKEN = re.compile(
    r"""(?P<blank>[^\S\n]+|[#!].*|\ufeff)
    |(?P<end>[\n;])
    |(?P<operator>=[ ]*~|~\*~|~~|<~|:=|==|[~|<>:=])
    |(?P<number>(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))
    |(?P<name>[\w.]+|`[^`\n]+`)
    |(?P<quoted>"[^"\n]*"|'[^'\n]*')
    |(?P<mark>[-+*?(),])
    |(?P<other>.)""",
    re.VERBOSE,
)
_OWN_MODEL = "Write the model as a JAX function, for `fit_structure`."
_REFUSED = {
    "<~": f"a composite (<~) is not part of a measurement model. {_OWN_MODEL}",
    ":=": "defined parameters (:=) are not supported. Remove the line, and compute them from `fit.parameters()`.",
    "==": f"constraints (==) are not supported. Give equal parameters one label. Otherwise: {_OWN_MODEL}",
    "<": f"inequalities are not supported. {_OWN_MODEL}",
    ">": f"inequalities are not supported. {_OWN_MODEL}",
    ":": "blocks and interactions (:) are not supported. For groups, pass `groups` and write c(a, b)*x.",
    "=": 'there is no operator "=". A factor is measured by "=~".',
}


class Statement(NamedTuple):
    lhs: str
    op: str
    rhs: str  # Empty for an intercept.
    modifiers: tuple[Modifier, ...]
    where: str  # The start of a message, such as "Line 3 of `pattern`".


class _Token(NamedTuple):
    kind: str
    text: str
    where: str


def _fault(token: _Token, cause: str) -> ValueError:
    return ValueError(f"{token.where}: {cause}")


def _shown(tokens: Sequence[_Token]) -> str:
    return f'"{plain(" ".join(token.text for token in tokens[:12]))[:80]}"'


def _formulas(text: str, argument: str) -> list[list[_Token]]:
    """A line without an operator continues the one before."""
    lines: list[list[_Token]] = [[]]
    number = 1
    for match in _TOKEN.finditer(text.replace("\r\n", "\n").replace("\r", "\n")):
        token = _Token(str(match.lastgroup), match.group(), f"Line {number} of `{argument}`")
        if token.kind == "other":
            raise _fault(token, f"{_shown([token])} has no meaning here. Put an unusual name between backticks.")
        if token.kind == "end":
            lines.append([])
            number += token.text == "\n"
        elif token.kind != "blank":
            lines[-1].append(token)
    formulas: list[list[_Token]] = []
    for line in filter(None, lines):
        if any(token.kind == "operator" for token in line):
            formulas.append(line)
        elif formulas:
            formulas[-1] += line
        else:
            raise _fault(line[0], f'{_shown(line)} has no operator, such as "=~".')
    return formulas


def _split(tokens: Sequence[_Token], marks: str, beside: _Token) -> Iterator[tuple[list[_Token], str]]:
    """The pieces between the ``marks`` that stand outside brackets, each with the mark that follows it."""
    piece: list[_Token] = []
    depth = 0
    for token in tokens:
        depth += (token.text == "(") - (token.text == ")")
        if depth < 0:
            raise _fault(token, 'a ")" closes nothing.')
        if depth or token.kind != "mark" or token.text not in marks:
            piece.append(token)
        elif piece:
            yield piece, token.text
            piece, beside = [], token
        else:
            raise _fault(token, f"nothing comes before {_shown([token])}.")
    if depth or not piece:
        raise _fault(beside, 'a "(" is never closed.' if depth else f"nothing follows {_shown([beside])}.")
    yield piece, ""


def _name(tokens: Sequence[_Token]) -> str:
    if tokens[0].text == "efa" and len(tokens) > 1:
        raise _fault(tokens[0], "exploratory blocks are not supported. Use `efa`.")
    if len(tokens) > 1 or tokens[0].kind != "name":
        raise _fault(tokens[-1], f'{_shown(tokens)} should be one name. Join names with "+".')
    return tokens[0].text.strip("`")


def _setting(tokens: Sequence[_Token]) -> float | str | None:
    bare = [token for token in tokens if token.text not in "()"]
    kinds = [token.text if token.kind == "mark" else token.kind for token in bare]
    if kinds in (["number"], ["-", "number"]):
        if math.isfinite(value := float("".join(token.text for token in bare))):
            return value
    elif kinds == ["name"] and len(tokens) == 1:
        return None if bare[0].text == "NA" else bare[0].text
    elif kinds == ["quoted"] and len(bare[0].text) > 2:
        return bare[0].text[1:-1]
    raise _fault(tokens[0], f"{_shown(tokens)} should be a number, NA, a label, or c() of one for each group.")


def _function(tokens: Sequence[_Token]) -> str | None:
    """The name of the one that the ``tokens`` call, if they are a call."""
    return tokens[0].text if len(tokens) > 2 and (tokens[1].text, tokens[-1].text) == ("(", ")") else None


def _modifiers(term: Sequence[tuple[list[_Token], str]]) -> Iterator[Modifier]:
    """Starting values, as ``start(0.5)*x`` or ``0.5?x``, are passed over."""
    for tokens, mark in term:
        function = _function(tokens)
        if function in ("equal", "label") and _function(tokens[2:-1]) == "c":
            tokens = tokens[2:-1]
        if function in ("c", "equal", "label"):
            yield tuple(_setting(piece) for piece, _ in _split(tokens[2:-1], ",", tokens[1]))
        elif function != "start" and mark == "*":
            yield (_setting(tokens),)


def _statements(formula: list[_Token]) -> Iterator[Statement]:
    place, *others = (j for j, token in enumerate(formula) if token.kind == "operator")
    operator = formula[place]
    op = operator.text.replace(" ", "")
    if op in _REFUSED:
        raise _fault(operator, _REFUSED[op])
    if others:
        raise _fault(formula[others[0]], f"{_shown(formula[others[0] :])} follows another operator on its line.")
    if not place:
        raise _fault(operator, f"nothing comes before {_shown([operator])}.")
    left = [_name(piece) for piece, _ in _split(formula[:place], "+", operator)]
    for term, _ in _split(formula[place + 1 :], "+", operator):
        *before, (target, _) = _split(term, "*?", term[0])
        modifiers, number = tuple(_modifiers(before)), [token.text for token in target]
        if op != "~":
            yield from (Statement(lhs, op, _name(target), modifiers, target[0].where) for lhs in left)
        elif number in (["0"], ["1"]):
            modifiers += ((0.0,),) * (number == ["0"])
            yield from (Statement(lhs, INTERCEPT, "", modifiers, target[0].where) for lhs in left)
        else:
            cause = f'"{plain(left[0])} ~ {_shown(target)[1:]} is a regression, and `cfa` fits measurement models.'
            raise _fault(operator, f"{cause} {_OWN_MODEL}")


@lru_cache(maxsize=32)
def parse(text: str, argument: str) -> tuple[Statement, ...]:
    return tuple(statement for formula in _formulas(text, argument) for statement in _statements(formula))


def parameter_called(label: str, where: str) -> tuple[Statement, int] | None:
    """lavaan's own label of a parameter is its formula, such as "f=~x2", or "f=~x2.g2" in the second group.

    Returns that formula and the group's number from zero; None for any other label.
    """
    if "~" not in label and "|" not in label:
        return None
    in_group = re.fullmatch(r"(.*)\.g([1-9]\d{0,5})", label)
    try:
        (statement,) = parse(in_group[1] if in_group else label, "pattern")
    except ValueError:
        raise ValueError(f'{where}: "{plain(label)}" should name one parameter, as "visual=~x2" does.') from None
    return statement._replace(where=where), int(in_group[2]) - 1 if in_group else 0


def named_rows(rows: Sequence[Row], labels: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each row as (lhs, op, rhs), from the ``labels`` of the variables and then the factors."""
    return [
        (labels[lhs], op, "" if op == INTERCEPT else f"t{rhs + 1}" if op == THRESHOLD else labels[rhs])
        for lhs, op, rhs in rows
    ]


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`"


def write(table: ParameterTable, labels: Sequence[str]) -> str:
    """Text that states every parameter, and so gives this model under any options."""
    numbers = np.array(table.numbers)
    uses = np.bincount(numbers[numbers != FIXED], minlength=table.n_free)

    def modifier(settings: list[str]) -> str:
        return f"{settings[0]}*" if len(set(settings)) == 1 else f"c({', '.join(settings)})*"

    lines = []
    for j, (lhs, op, rhs) in enumerate(named_rows(table.rows, list(map(_quoted, labels)))):
        if table.is_derived[j]:
            continue
        own = numbers[:, j]
        text = modifier([repr(values[j]) if k == FIXED else "NA" for k, values in zip(own, table.values, strict=True)])
        shared = ["NA" if k == FIXED or uses[k] == 1 else f"p{k + 1}" for k in own]
        if set(shared) != {"NA"}:
            fixed = [repr(values[j]) for values in table.values]
            text += modifier([fixed[g] if own[g] == FIXED else label for g, label in enumerate(shared)])
        lines.append(f"{lhs} ~ {text}1" if op == INTERCEPT else f"{lhs} {op} {text}{rhs}")
    return "\n".join(lines)

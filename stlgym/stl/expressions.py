"""Reads expressions: looks names up, tells formulas from numbers and shapes, and expands derived operators."""

import math
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

from lark import Token, Tree, v_args
from lark.tree import Meta
from lark.visitors import Transformer_NonRecursive

from stlgym.errors import suggest
from stlgym.stl.arithmetic import fold
from stlgym.stl.formula import (
    FIELDS,
    FOREVER,
    ONE_STEP,
    Bound,
    Comparison,
    Expr,
    Formula,
    Meaning,
    Window,
    implication,
    negation,
)
from stlgym.stl.program import Arith, Logic, intern
from stlgym.stl.source import Mistake, Source, shorten
from stlgym.stl.syntax import KEYWORDS, SYNONYMS

MAX_MEMBERS = 1000  # of a group that the spec declares
LONGEST_LABEL = 200
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
STEPS = ("steps", "step")
OPERATORS = {"+": Arith.ADD, "-": Arith.SUB, "*": Arith.MUL, "/": Arith.DIV, "^": Arith.POW}
OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
SHIFTS = {"next": Logic.ALWAYS, "s_next": Logic.EVENTUALLY, "prev": Logic.HISTORICALLY, "s_prev": Logic.ONCE}
# The parameters of each function; "..." takes any number more.
FUNCTIONS = {
    **dict.fromkeys(["abs", "sqrt", "exp", "log"], ("x",)),
    "pow": ("x", "y"),
    **dict.fromkeys(["min", "max"], ("x", "y", "...")),
    **dict.fromkeys(["rise", "fall"], ("formula",)),
    "dist": ("point", "shape"),
    "inside": ("point", "shape"),
    **FIELDS,
    "group": ("shape", "..."),
}
_COMMENT = re.compile(r"(`[^`]*`)|(?:#|//).*|/\*[\s\S]*?(?:\*/|\Z)")  # the group keeps quoted names whole


class Value(NamedTuple):
    """What a stretch of text stands for: a formula, or the index of an Expr."""

    content: Formula | int
    start: int
    end: int


def set_aside(name: str) -> str:
    """The name under which a requirement is known to later formulas, apart from the signals and definitions."""
    return f"require {name}"


@v_args(meta=True, inline=True)
class Expressions(Transformer_NonRecursive):
    """lark calls the method that has a rule's name on the rule's parts, innermost first and in the text's order."""

    def __init__(self, source: Source, params: Mapping[str, float], tree: Tree) -> None:
        super().__init__(visit_tokens=False)
        self.source, self.overrides = source, params
        self.meaning = Meaning()
        self.table: dict[Expr, int] = {}
        self.scope: dict[str, Formula | int] = {}
        self.used: set[str] = set()
        self.flags: set[str] = set()  # the signals that are declared `bool`
        naming = [statement for statement in tree.children if statement.data == "definition"]
        naming += [part for statement in tree.children if statement.data == "parameters" for part in statement.children]
        self.defined: dict[str, int] = {}  # where each name is first given a meaning
        names: list[Any] = [part.children[0] for part in naming]
        for name in sorted(names, key=lambda name: name.start_pos):
            self.defined.setdefault(name.value, name.start_pos)

    def text(self, value: Value, limit: int = 80) -> str:
        written = self.source.text[value.start : min(value.end, value.start + 5 * limit)]
        return shorten(_COMMENT.sub(r"\1", written), limit)

    def add(self, expr: Expr, at: int) -> int:
        index = intern(self.table, expr)
        if index == len(self.meaning.exprs):
            self.meaning.exprs.append(expr)
            self.meaning.places.append(at)
        return index

    def constant(self, value: float, at: int) -> int:
        return self.add(Expr(Arith.CONST, value=value), at)

    def apply(self, op: Arith, operands: tuple[int, ...], at: int) -> int:
        exprs = [self.meaning.exprs[operand] for operand in operands]
        if all(expr.op == Arith.CONST for expr in exprs):
            return self.constant(fold(op, [expr.value for expr in exprs], at), at)
        return self.add(Expr(op, operands), at)

    def expr(self, value: Value) -> Expr | None:
        return None if isinstance(value.content, Formula) else self.meaning.exprs[value.content]

    def as_formula(self, value: Value) -> Formula:
        if isinstance(value.content, Formula):
            return value.content
        expr, text = self.meaning.exprs[value.content], self.text(value)
        if expr.op == Arith.SIGNAL and isinstance(earlier := self.scope.get(set_aside(expr.name)), Formula):
            return earlier
        if expr.op == Arith.SIGNAL and expr.name in self.flags:
            is_set = Comparison(">", value.content, self.constant(0.5, value.start))
            return Formula(Logic.PREDICATE, comparison=is_set, labels=(f"{text} > 0.5", f"{text} <= 0.5"))
        if expr.op in FIELDS or expr.op == "group":
            raise Mistake(f"{text!r} is a shape, not a formula; write inside(ego, {text})", value.start)
        hint = f"; compare it with something, as in {text} > 0"
        if expr.op == Arith.SIGNAL:
            hint = suggest(expr.name, [*self.meaning.formulas, *self.meaning.requirements]) or hint
            if expr.name.endswith(".stl"):
                hint = "; to read a file, call Spec.load(path)"
        if self.source.text[value.end :].lstrip().startswith("=>"):
            hint += " ('=>' means implies; 'at least' is '>=')"
        raise Mistake(f"{text!r} is not a formula{hint}", value.start)

    def as_number(self, value: Value) -> int:
        if isinstance(value.content, Formula):
            raise Mistake(
                f"{self.text(value)!r} is a formula, not a number; join formulas with and, or, iff", value.start
            )
        op = self.meaning.exprs[value.content].op
        if op in FIELDS or op == "group":
            raise Mistake(f"{self.text(value)!r} is a shape, not a number; use it in dist() or inside()", value.start)
        return value.content

    def as_constant(self, value: Value, what: str) -> float:
        expr = self.meaning.exprs[self.as_number(value)]
        if expr.op != Arith.CONST:
            hint = suggest(expr.name, self.meaning.params) or "; use numbers, and names set with 'param name = 1'"
            raise Mistake(f"{what} must be a constant, and {self.text(value)!r} is not{hint}", value.start)
        return expr.value

    def as_shape(self, value: Value) -> int:
        expr = self.expr(value)
        if expr is not None and expr.op == Arith.SIGNAL:
            return self.add(Expr("named", name=expr.name), value.start)
        if expr is not None and (expr.op in FIELDS or expr.op == "group"):
            return self.table[expr]
        raise Mistake(f"{self.text(value)!r} is not a shape; name one, or write point(x, y)", value.start)

    def number(self, meta: Meta, token: Token) -> Value:
        return _spanning(meta, self.constant(float(token.value), meta.start_pos))

    def truth(self, meta: Meta, token: Token) -> Value:
        return _spanning(meta, Formula(Logic[token.value.upper()]))

    def brackets(self, meta: Meta, _open: Token, inner: Value, _close: Token) -> Value:
        return _spanning(meta, inner.content)

    def name(self, meta: Meta, token: Token, now: Token | None) -> Value:
        name, at = token.value, meta.start_pos
        owner, _, part = name.partition(".")
        self.used.update((name, owner))
        if name in self.scope and not (now and isinstance(self.scope[name], Formula)):
            return _spanning(meta, self.scope[name])
        if name in self.overrides and name not in self.defined:
            self.meaning.params[name] = self.overrides[name]
            return _spanning(meta, self.constant(self.overrides[name], at))
        if isinstance(shape := self.scope.get(owner), int) and (found := self.part(shape, owner, part, at)) is not None:
            return _spanning(meta, found)
        for early in {name, owner} - self.scope.keys():
            if early in self.defined and not now:
                line = self.source.line(self.defined[early])
                raise Mistake(f"{early!r} is used before its definition on line {line} is complete; "
                              "define it first, or give it a name that no signal has", at)  # fmt: skip
        return _spanning(meta, self.add(Expr(Arith.SIGNAL, name=name), at))

    def part(self, shape: int, owner: str, part: str, at: int) -> int | None:
        """`owner.part`, where the owner is a declared shape or another name for one among the signals."""
        expr = self.meaning.exprs[shape]
        if expr.op == Arith.SIGNAL:
            return self.add(Expr(Arith.SIGNAL, name=f"{expr.name}.{part}"), at)
        if expr.op not in FIELDS:
            return None
        fields = FIELDS[str(expr.op)]
        if part not in fields:
            raise Mistake(f"the {expr.op} {owner!r} has no {part!r}; it has {', '.join(fields)}", at)
        return expr.operands[fields.index(part)]

    def signed(self, meta: Meta, sign: Token, operand: Value) -> Value:
        number = self.as_number(operand)
        return _spanning(meta, self.apply(Arith.NEG, (number,), meta.start_pos) if sign.value == "-" else number)

    def arithmetic(self, meta: Meta, left: Value, op: Token, right: Value) -> Value:
        operands = (self.as_number(left), self.as_number(right))
        return _spanning(meta, self.apply(OPERATORS[op.value], operands, meta.start_pos))

    def comparison(self, meta: Meta, left: Value, token: Token, right: Value) -> Value:
        op = token.value
        a, b = (self.compared(side, op) for side in (left, right))
        comparison = Comparison(op.replace("<", ">"), b, a) if "<" in op else Comparison(op, a, b)
        one, other = self.text(left, LONGEST_LABEL), self.text(right, LONGEST_LABEL)
        labels = (f"{one} {op} {other}", f"{one} {OPPOSITES[op]} {other}")
        return _spanning(meta, Formula(Logic.PREDICATE, comparison=comparison, labels=labels))

    def compared(self, side: Value, op: str) -> int:
        """A side of a comparison. In `brake == true`, true is 1 and false is 0."""
        if op in ("==", "!=") and isinstance(side.content, Formula) and side.content.op in (Logic.TRUE, Logic.FALSE):
            return self.constant(float(side.content.op == Logic.TRUE), side.start)
        return self.as_number(side)

    def connective(self, meta: Meta, left: Value, op: Token, right: Value) -> Value:
        p, q = self.as_formula(left), self.as_formula(right)
        if op.value in ("and", "or"):
            return _spanning(meta, Formula(Logic[op.value.upper()], (p, q)))
        if op.value == "->":
            return _spanning(meta, implication(p, q, self.text(left)))
        same = Formula(Logic.AND, (implication(p, q), implication(q, p)))
        return _spanning(meta, same if op.value == "iff" else negation(same))

    def prefix(self, meta: Meta, token: Token, window: Window | None, operand: Value) -> Value:
        op, p = token.value, self.as_formula(operand)
        if op != "not" and op not in SHIFTS:
            return _spanning(meta, Formula(Logic[op.upper()], (p,), window or FOREVER))
        if window:
            raise Mistake(
                f"{op!r} takes no window; to look ahead or back, write always[2, 2] or once[2, 2]", window[0].at
            )
        return _spanning(meta, negation(p) if op == "not" else Formula(SHIFTS[op], (p,), ONE_STEP))

    def infix(self, meta: Meta, left: Value, op: Token, window: Window | None, right: Value) -> Value:
        operands, window = (self.as_formula(left), self.as_formula(right)), window or FOREVER
        formula = Formula(Logic.SINCE if op.value == "since" else Logic.UNTIL, operands, window)
        if op.value == "unless":
            formula = Formula(Logic.OR, (Formula(Logic.ALWAYS, operands[:1], (FOREVER[0], window[1])), formula))
        return _spanning(meta, formula)

    def bound(self, _meta: Meta, value: Value, unit: Token | None) -> tuple[Value, str | None]:
        if unit is not None and unit not in (*SECONDS, *STEPS):
            raise Mistake(
                f"unknown unit {shorten(unit)!r}; the units are {', '.join(SECONDS)} and steps", unit.start_pos
            )
        return value, unit and str(unit)

    def window(self, _meta: Meta, _open: Token, *parts: Any) -> Window:
        (first, first_unit), (last, last_unit) = parts[0], parts[-2]
        lo, hi = self.timed(first, first_unit or last_unit), self.timed(last, last_unit)
        if first_unit not in (None, "s") and last_unit is None and math.isfinite(hi.value):
            raise Mistake(f"the first bound is in {first_unit}, so give this one a unit too", hi.at)
        if math.isinf(lo.value):
            raise Mistake("a window cannot start at inf; write [0, inf]", lo.at)
        if lo.in_steps == hi.in_steps and lo.value > hi.value and not math.isclose(lo.value, hi.value):
            raise Mistake("this window starts after it ends; put the smaller bound first", lo.at)
        self.meaning.bounds += [lo, hi]
        return lo, hi

    def timed(self, value: Value, unit: str | None) -> Bound:
        amount = self.as_constant(value, "a bound")
        if amount < 0:
            raise Mistake(f"a bound cannot be negative ({amount:g}); look back with once or historically", value.start)
        return Bound(amount * SECONDS.get(unit or "s", 1.0), unit in STEPS, value.start)

    def call(self, meta: Meta, token: Token, _open: Token, *parts: Any) -> Value:
        name, arguments = token.value, [part for part in parts[:-1] if part is not None]
        if name not in FUNCTIONS:
            hint = suggest(SYNONYMS.get(name.lower(), name.lower()), [*FUNCTIONS, *KEYWORDS])
            known = f"{' The' if hint else '; the'} functions are {', '.join(FUNCTIONS)}"
            raise Mistake(f"unknown function {shorten(name)!r}{hint}{known}", meta.start_pos)
        wanted = FUNCTIONS[name]
        if len(arguments) < len(wanted) - 1 if "..." in wanted else len(arguments) != len(wanted):
            raise Mistake(f"{name} got {len(arguments)} argument(s); write {name}({', '.join(wanted)})", meta.start_pos)
        return _spanning(meta, self.function(name, arguments, _spanning(meta, 0)))

    def function(self, name: str, arguments: list[Value], whole: Value) -> Formula | int:
        at = whole.start
        if name in ("rise", "fall"):
            p = self.as_formula(arguments[0])
            p = p if name == "rise" else negation(p)
            return Formula(Logic.AND, (p, negation(Formula(Logic.ONCE, (p,), ONE_STEP))))
        if name in ("dist", "inside"):
            gap = self.add(Expr("dist", tuple(map(self.as_shape, arguments))), at)
            text, inside = self.text(whole, LONGEST_LABEL), Comparison(">=", self.constant(0.0, at), gap)
            return gap if name == "dist" else Formula(Logic.PREDICATE, comparison=inside, labels=(text, f"not {text}"))
        if name == "group":
            return self.group(arguments, at)
        numbers = tuple(map(self.as_number, arguments))
        if name in FIELDS:
            for size in arguments[2:] if name != "wall" else ():
                if (expr := self.expr(size)) and expr.op == Arith.CONST and expr.value < 0:
                    raise Mistake(f"a size cannot be negative; write {name}({', '.join(FIELDS[name])})", size.start)
            return self.add(Expr(name, numbers), at)
        op = Arith[name.upper()]
        return reduce(lambda a, b: self.apply(op, (a, b), at), numbers) if numbers[1:] else self.apply(op, numbers, at)

    def group(self, arguments: list[Value], at: int) -> int:
        members: dict[int, None] = {}
        for argument in arguments:
            shape = self.as_shape(argument)
            if self.meaning.exprs[shape].op == "group":
                members |= dict.fromkeys(self.meaning.exprs[shape].operands)
            else:
                members[self.add(Expr("member", (shape,), name=self.text(argument)), at)] = None
            if len(members) > MAX_MEMBERS:
                raise Mistake(f"a declared group may have at most {MAX_MEMBERS} members; split it", at)
        return self.add(Expr("group", tuple(members)), at)


def _spanning(meta: Meta, content: Formula | int) -> Value:
    return Value(content, meta.start_pos, meta.end_pos)

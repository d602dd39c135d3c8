"""A brute-force oracle for STL, straight from the definitions. It shares no code with the product.

A formula is a tuple. Windows are in steps, and `hi` is None where there is no end.

    ("true",)  ("false",)
    (comparison, signal, number or signal)
    ("not" | "next" | "s_next" | "prev" | "s_prev" | "rise" | "fall", p)
    ("and" | "or" | "->" | "iff" | "xor", p, q)
    ("always" | "eventually" | "historically" | "once", lo, hi, p)
    ("until" | "unless" | "since", lo, hi, p, q)

Signals map names to sequences of one length.
"""

import math
import operator
from functools import cache

from hypothesis import strategies as st

SIGNALS = ("x", "y", "z")
GRID = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)  # coarse, so that ties occur
HOLDS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
CONNECTIVES = ("not", "and", "or", "->", "iff", "xor")
FUTURE = ("always", "eventually", "until", "unless", "next", "s_next")
PAST = ("historically", "once", "since", "prev", "s_prev", "rise", "fall")
WINDOWED = ("always", "eventually", "historically", "once", "until", "unless", "since")
BINARY = ("and", "or", "->", "iff", "xor", "until", "unless", "since")
SHIFTS = {"next": "always", "s_next": "eventually", "prev": "historically", "s_prev": "once"}


@st.composite
def formulas(
    draw, depth=3, future=True, past=True, unbounded=True, constants=True, equality=True,
    operators=None, signals=SIGNALS, max_bound=4,
):  # fmt: skip
    """Formulas up to `depth` operators deep. `operators` lists the only ones to use, despite `future` and `past`."""
    operators = tuple(operators or CONNECTIVES + FUTURE * 2 * future + PAST * past)
    comparisons = ("<", "<=", ">", ">=") * 2 + ("==", "!=") * equality

    def leaf():
        if constants and draw(st.integers(0, 11)) == 11:
            return (draw(st.sampled_from(("true", "false"))),)
        against = draw(st.sampled_from((0.0, 0.0, 0.5, -0.5, 1.0, -1.0, signals[-1])))
        return draw(st.sampled_from(comparisons)), draw(st.sampled_from(signals)), against

    def window():
        lo = draw(st.sampled_from((0, 0, *range(max_bound + 1))))
        return lo, draw(st.sampled_from([*range(lo, max_bound + 1), *[None] * unbounded]))

    def build(depth):
        if depth == 0 or draw(st.integers(0, 7)) == 7:
            return leaf()
        op = draw(st.sampled_from(operators))
        bounds = window() if op in WINDOWED else ()
        return op, *bounds, *(build(depth - 1) for _ in range(2 if op in BINARY else 1))

    return build(depth)


@st.composite
def traces(draw, min_length=1, max_length=10, signals=SIGNALS, values=GRID):
    """Each signal as a list of floats."""
    length = draw(st.integers(min_length, max_length))
    return {name: draw(st.lists(st.sampled_from(values), min_size=length, max_size=length)) for name in signals}


def text(formula):
    """The formula in the spec language, fully parenthesised, for dt = 1."""
    op, *parts = formula
    if op in ("true", "false"):
        return op
    if op in HOLDS:
        return f"({parts[0]} {op} {parts[1]})"
    if op in WINDOWED:
        lo, hi, *parts = parts
        op += "" if (lo, hi) == (0, None) else f"[{lo},{'inf' if hi is None else hi}]"
    if len(parts) == 2:
        return f"({text(parts[0])} {op} {text(parts[1])})"
    return f"({op} ({text(parts[0])}))"


def robustness_trace(formula, signals, ends="cut", tau=None):
    """The robustness at each time; with `tau`, by log-sum-exp."""
    length = _length(signals)
    value = _evaluator(lambda atom, t, _: _margin(atom, signals, t), length, tau)
    return [value(formula, t, True, _place(ends)) for t in range(length)]


def verdict_trace(formula, signals, ends="cut"):
    """Whether the formula holds at each time."""
    length = _length(signals)
    value = _evaluator(lambda atom, t, _: _sign(atom, signals, t), length)
    return [value(formula, t, True, _place(ends)) > 0 for t in range(length)]


def three_valued(formula, prefix, length, ends="cut"):
    """(lower, upper, verdict or None) at time 0, when only a prefix of a trace of `length` samples is known.

    Each occurrence of a predicate is unknown by itself, as in Kleene's logic.
    """
    known = _length(prefix)

    def extreme(score, unknown):
        def atom_value(atom, t, positive):
            return score(atom, prefix, t) if t < known else unknown if positive else -unknown

        return _evaluator(atom_value, length)(formula, 0, True, _place(ends))

    verdict = True if extreme(_sign, -math.inf) > 0 else False if extreme(_sign, math.inf) < 0 else None
    return extreme(_margin, -math.inf), extreme(_margin, math.inf), verdict


def _length(signals):
    return len(next(iter(signals.values()), ()))


def _place(ends):
    return {"cut": "cut", "episode": "top"}[ends]


def _sides(atom, signals, t):
    return [float(signals[side][t]) if isinstance(side, str) else side for side in atom[1:]]


def _margin(atom, signals, t):
    a, b = _sides(atom, signals, t)
    return {">": a - b, ">=": a - b, "<": b - a, "<=": b - a, "==": -abs(a - b), "!=": abs(a - b)}[atom[0]]


def _sign(atom, signals, t):
    return 1.0 if HOLDS[atom[0]](*_sides(atom, signals, t)) else -1.0


def _expand(formula):
    """A derived operator in terms of others, or None."""
    match formula:
        case ("->", p, q):
            return "or", ("not", p), q
        case ("iff", p, q):
            return "and", ("->", p, q), ("->", q, p)
        case ("xor", p, q):
            return "not", ("iff", p, q)
        case ("unless", lo, hi, p, q):
            return "or", ("always", 0, hi, p), ("until", lo, hi, p, q)
        case ("rise", p):
            return "and", p, ("not", ("s_prev", p))
        case ("fall", p):
            return "rise", ("not", p)
        case (op, p) if op in SHIFTS:
            return SHIFTS[op], 1, 1, p
    return None


def _evaluator(atom_value, length, tau=None):
    """value(formula, t, positive, place): `positive` is false under an odd number of negations.

    For an episode, `place` is "top" above every temporal operator, "forgiving" under an outer always, and else
    "strict". A bounded window that passes the end sees one more sample there, as good or as bad as can be.
    """

    def most(values):
        top = max(values, default=-math.inf)
        if tau is None or math.isinf(top):
            return top
        return top + tau * math.log(sum(math.exp((value - top) / tau) for value in values))

    def least(values):
        return -most([-value for value in values])

    @cache
    def value(formula, t, positive, place):
        op, *parts = formula
        if op in HOLDS:
            return atom_value(formula, t, positive)
        if op in ("true", "false"):
            return math.inf if op == "true" else -math.inf
        if expanded := _expand(formula):
            return value(expanded, t, positive, place)
        if op == "not":
            return -value(parts[0], t, not positive, place)
        if op in ("and", "or"):
            return (least if op == "and" else most)([value(part, t, positive, place) for part in parts])
        return temporal(op, parts, t, positive, place)

    def temporal(op, parts, t, positive, place):
        lo, hi, p, q = *parts[:3], parts[-1]
        inner = place
        if place == "top":
            inner = "forgiving" if op == ("always" if positive else "eventually") else "strict"

        def along(formula, times):
            return [value(formula, u, positive, inner) for u in times]

        ahead = op in FUTURE
        window = [u for u in range(length) if lo <= (u - t if ahead else t - u) <= (math.inf if hi is None else hi)]
        beyond = []
        if ahead and place != "cut" and hi is not None and t + hi >= length:
            beyond = [math.inf if (place == "forgiving") == positive else -math.inf]
        if op in ("always", "historically"):
            return least(along(p, window) + beyond)
        if op in ("eventually", "once"):
            return most(along(p, window) + beyond)
        between = (lambda u: range(t, u)) if ahead else (lambda u: range(u + 1, t + 1))
        witnesses = [least(along(q, [u]) + along(p, between(u))) for u in window]
        return most(witnesses + [least([last, *along(p, range(t, length))]) for last in beyond])

    return value

"""Reads a spec's statements into its `Meaning`."""

from collections.abc import Mapping

from lark import Token, Tree, v_args
from lark.exceptions import VisitError
from lark.tree import Meta

from stlgym.errors import SpecError, suggest
from stlgym.stl.expressions import Expressions, Value, set_aside
from stlgym.stl.formula import Formula, Meaning
from stlgym.stl.program import Arith, Logic
from stlgym.stl.source import Mistake, Source
from stlgym.stl.syntax import MAX_TEXT, parse

UNNAMED = "spec"  # the name of a formula that stands alone


def understand(source: Source, params: Mapping[str, float]) -> Meaning:
    tree = parse(source.text)
    reader = _Statements(source, params, tree)
    try:
        reader.transform(tree)
    except VisitError as error:
        raise error.orig_exc from None
    return reader.finish()


def text_of(name: str, text: str, meaning: Meaning) -> str:
    """The text of a spec whose one requirement is the named formula. The other requirements become definitions."""
    pieces, done = [], 0
    for other, start, end in meaning.heads:
        head = f"require {_quoted(name)}:" if other == name else f"`{set_aside(other)}` :="
        pieces += [text[done:start], head + " " * (start == end)]
        done = end
    pieces.append(text[done:])
    if all(other != name for other, _, _ in meaning.heads):
        pieces.append(f"\nrequire {_quoted(name)}: `{name}`\n")
    return "".join(pieces)


def _quoted(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else f"`{name}`"


def _follows(formula: Formula, checked: set[Formula]) -> bool:
    """Whether it is one of the checked formulas, or a chain of them such as `p and q and r`."""
    while formula not in checked and formula.op == Logic.AND and formula.operands[1] in checked:
        formula = formula.operands[0]
    return formula in checked


@v_args(meta=True, inline=True)
class _Statements(Expressions):
    def __init__(self, source: Source, params: Mapping[str, float], tree: Tree) -> None:
        super().__init__(source, params, tree)
        self.last: tuple[str, Value] | None = None
        self.unnamed: list[int] = []
        self.assigned: list[tuple[Token, Token, bool]] = []  # name, `=`, and whether the value is a constant

    def setting(self, _meta: Meta, name: Token, _equals: Token, value: Value) -> None:
        if name.value not in self.meaning.params:
            self.check_new(name)
        amount = self.overrides.get(name.value, self.as_constant(value, "a parameter"))
        self.meaning.params[name.value] = amount
        self.scope[name.value] = self.constant(amount, value.start)

    def declaration(self, _meta: Meta, keyword: Token, *names: Token) -> None:
        if keyword.value == "bool":
            self.flags.update(name.value for name in names)

    def definition(self, _meta: Meta, name: Token, sign: Token, value: Value) -> None:
        self.check_new(name)
        self.scope[name.value] = value.content
        if isinstance(value.content, Formula):
            self.meaning.formulas[name.value] = value.content
            self.last = (name.value, value)
        elif sign.value == "=":
            self.assigned.append((name, sign, self.meaning.exprs[value.content].op == Arith.CONST))

    def check_new(self, name: Token) -> None:
        if name.value in self.scope:
            line = self.source.line(self.defined.get(name.value, 0))
            raise Mistake(f"{name.value!r} is already defined on line {line}; choose another name", name.start_pos)

    def requirement(self, meta: Meta, keyword: Token, label: Token | None, colon: Token | None, value: Value) -> None:
        formula, requirements = self.as_formula(value), self.meaning.requirements
        name = self.text(value) if label is None else label.value
        if label is None and name not in self.meaning.formulas:
            name = f"requirement_{len(self.meaning.heads) + 1}"
        if name in requirements:
            raise Mistake(f"two requirements are called {name!r}; rename one", (label or keyword).start_pos)
        requirements[name] = self.scope[set_aside(name)] = formula
        self.meaning.texts[name] = self.text(value, MAX_TEXT)
        self.meaning.heads.append((name, meta.start_pos, (colon or keyword).end_pos or 0))

    def formula(self, _meta: Meta, value: Value) -> None:
        self.last = (UNNAMED, value._replace(content=self.as_formula(value)))
        self.unnamed.append(value.start)

    def finish(self) -> Meaning:
        meaning = self.meaning
        for name, sign, is_constant in self.assigned:
            if name.value not in self.used and (is_constant or not (self.last or meaning.requirements)):
                raise Mistake(
                    f"this defines {name.value!r}, which nothing uses; to compare, write '=='", sign.start_pos
                )
        if meaning.requirements and self.unnamed:
            raise Mistake("this formula would be ignored; put 'require name:' before it", self.unnamed[0])
        if not meaning.requirements:
            self.require_last()
        checked = set(meaning.requirements.values())
        if self.last and _follows(last := self.as_formula(self.last[1]), checked):  # as RTAMT's output often does
            checked.add(last)
        meaning.unused = [
            name
            for name, formula in meaning.formulas.items()
            if not (name in self.used or formula in checked or name.startswith(set_aside("")))
        ]
        for unknown in self.overrides.keys() - meaning.params.keys():
            hint = suggest(unknown, meaning.params) or f"; the spec has {', '.join(meaning.params) or 'none'}"
            raise SpecError(f"unknown parameter {unknown!r}{hint}")
        return meaning

    def require_last(self) -> None:
        if self.last is None:
            raise Mistake("the spec has no formula; write one, such as always (x > 0)", len(self.source.text.rstrip()))
        name, value = self.last
        formula = self.meaning.requirements[name] = self.as_formula(value)
        self.meaning.texts[name] = self.text(value, MAX_TEXT)
        self.meaning.heads = [(f"{UNNAMED} {number}", at, at) for number, at in enumerate(self.unnamed, 1)]
        self.meaning.ignored = self.unnamed
        if self.meaning.formulas.get(name) is not formula:
            at = self.meaning.ignored.pop()
            self.meaning.heads[-1] = (name, at, at)

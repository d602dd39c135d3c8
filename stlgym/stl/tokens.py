"""Between the lexer and the parser: gives each token its role, and finds where statements end.

Afterwards an operator's `value` is its one canonical spelling, whichever alias was written.
"""

import unicodedata
from collections.abc import Iterator

from lark import Token
from lark.lark import PostLex

from stlgym.stl.source import Mistake

MAX_NESTING = 1000

# Role -> one string for each operator: its canonical spelling, then its aliases.
_SPELLINGS = {
    "PREFIX": [
        "not ! ~ ¬",
        "always G alw alw_ □",
        "eventually F ev ev_ ◇ ◊",
        "historically H hist hist_",
        "once O once_",
        "next X",
        "s_next sX",
        "prev Y",
        "s_prev sY",
    ],
    "UNTIL": ["until U until_", "unless W", "since S since_"],
    "AND": ["and & && ∧"],
    "OR": ["or | || \N{LOGICAL OR}"],
    "IMPLIES": ["-> implies => → ⇒"],
    "IFF": ["iff <-> <=> ↔ ⇔", "xor"],
    "COMPARE": ["<", "<= ≤", ">", ">= ≥", "==", "!= !== ~= ≠"],
    "SIGN": ["+", "- \N{MINUS SIGN}"],
    "TIMES": ["* .*", "/ ./"],
    "POWER": ["^ ** .^"],
    "TRUTH": ["true True TRUE", "false False FALSE"],
    "NUMBER": ["inf Inf ∞"],
    "OPEN": ["("],
    "CLOSE": [")"],
    "OPEN_WINDOW": ["["],
    "CLOSE_WINDOW": ["]"],
    "DEFINE": [":="],
    "EQUALS": ["="],
    "COLON": [":"],
    "_COMMA": [","],
    "_END": [";"],
}
ROLES = {
    alias: (role, operator.split()[0])
    for role, operators in _SPELLINGS.items()
    for operator in operators
    for alias in operator.split()
}
LETTERS = frozenset("GFHOXYUWS")
TYPES = frozenset({"float", "int", "long", "real", "bool", "signal"})
QUALIFIERS = frozenset({"input", "output", "const"})
OPENERS = {
    "require": "REQUIRE",
    "param": "_PARAM",
    "const": "_PARAM",
    **dict.fromkeys([*TYPES, "input", "output", "specification"], "DECLARE"),
}

BINARY = frozenset({"UNTIL", "AND", "OR", "IMPLIES", "IFF", "COMPARE", "SIGN", "TIMES", "POWER"})
OPERAND_ENDS = frozenset({"NAME", "NUMBER", "TRUTH", "CLOSE", "NOW"})
_ASSIGNS = frozenset({"DEFINE", "EQUALS"})
_AFTER_NAME = BINARY | _ASSIGNS | {"CLOSE", "CLOSE_WINDOW", "_COMMA", "COLON", "NOW", "_END"}
_BEFORE_NAME = frozenset({"COMPARE", "SIGN", "TIMES", "POWER", "_COMMA", "_PARAM", "DECLARE"})


class Roles(PostLex):
    always_accept = ("COMMENT", "IMPORT", "TOPIC", "QUOTED", "NEWLINE", "SYMBOL")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        tokens, starts_line = _spell(_without_ros(stream))
        _name_letters(tokens)
        return _statements(tokens, starts_line)


def _without_ros(stream: Iterator[Token]) -> Iterator[Token]:
    """RTAMT's imports and topics only connect signals to ROS. A message type that was imported declares as `float`."""
    imported, declares = set(), True
    for token in stream:
        if token.type == "IMPORT":
            imported.add(token.split()[-1])
        elif token.type != "TOPIC":
            yield token.update(value="float") if declares and token.value in imported else token
            declares = token.type == "NEWLINE" or token.value in QUALIFIERS


def _spell(stream: Iterator[Token]) -> tuple[list[Token], list[bool]]:
    """Each token with the role that its spelling alone suggests, and whether it is the first on its line."""
    tokens, starts_line, fresh = [], [], True
    for token in stream:
        if token.type in ("COMMENT", "NEWLINE"):
            if token.startswith("/*") and not token[2:].endswith("*/"):
                raise Mistake("this comment never ends; close it with */", token.start_pos)
            fresh |= "\n" in token
            continue
        if token.type == "QUOTED":
            token.type, token.value = "NAME", token[1:-1]
        elif token.value in ROLES:
            token.type, token.value = ROLES[token.value]
        elif token.type == "SYMBOL":
            raise Mistake(_stray(token.value), token.start_pos)
        tokens.append(token)
        starts_line.append(fresh)
        fresh = False
    return tokens, starts_line


def _stray(character: str) -> str:
    if character == "`":
        return "this backtick needs a name and a second backtick on the same line"
    if character == "%":
        return "unexpected '%'; a comment starts with # or //"
    if character in "{}":
        return f"unexpected {character!r}; group with ( ) and write windows as [0, 5]"
    if character == "\0":
        return "unexpected null character; save the spec as plain text in UTF-8"
    described = repr(character) if character.isascii() else f"{character!r} ({unicodedata.name(character, 'unnamed')})"
    return f"unexpected {described}; remove it or, if it is part of a signal's name, put that name in `backticks`"


def _as_name(token: Token) -> None:
    token.type, token.value = "NAME", str(token)


def _name_letters(tokens: list[Token]) -> None:
    """An operator letter is a name where no operand follows it."""
    following = "_END"
    for index in range(len(tokens) - 1, -1, -1):
        token = tokens[index]
        follows_operand = index > 0 and tokens[index - 1].type in OPERAND_ENDS
        joins_signed = token.type == "UNTIL" and following == "SIGN" and follows_operand  # x > 0 U -y > 0
        if str(token) in LETTERS and following in _AFTER_NAME and not joins_signed:
            _as_name(token)
        following = token.type


def _opening(tokens: list[Token], starts_line: list[bool], index: int) -> int:
    """Marks the keywords that open the statement at `index`, and counts them. Elsewhere they are plain names."""

    def word(at: int) -> str:
        return str(tokens[at]) if at < len(tokens) and not starts_line[at] else ""

    first = str(tokens[index])
    if first not in OPENERS or index + 1 == len(tokens):
        return 0
    after = tokens[index + 1]
    if first == "require" and word(index + 2) == ":" and word(index + 1).isidentifier():
        _as_name(after)  # a requirement may be called `next` or `once`
    if after.type in _AFTER_NAME and not (first == "require" and after.type == "SIGN"):
        return 0
    tokens[index].type = OPENERS[first]
    if first in QUALIFIERS and word(index + 1) in TYPES and word(index + 2) not in ("", "=", ",", ";"):
        tokens[index].value = word(index + 1)  # one token stands for both words, and holds the type
        return 2
    return 1


def _ends_before(previous: Token, token: Token) -> bool:
    """Whether a line break outside brackets, between these two, ends the statement."""
    if previous.type not in OPERAND_ENDS:
        return False
    if token.type == "SIGN" and token.value == "-":
        raise Mistake(
            "a line that starts with a minus may continue the last statement or begin a new one; "
            "move the minus to the end of the last line, or end that line with ';'",
            token.start_pos,
        )
    return token.type not in BINARY | _ASSIGNS


def _track_brackets(opened: list[Token], token: Token) -> None:
    if token.type in ("OPEN", "OPEN_WINDOW"):
        opened.append(token)
        if len(opened) > MAX_NESTING:
            raise Mistake(f"brackets nest more than {MAX_NESTING} deep; name the inner parts with :=", token.start_pos)
    elif token.type in ("CLOSE", "CLOSE_WINDOW"):
        if not opened:
            raise Mistake(f"this {token.value!r} closes nothing; remove it", token.start_pos)
        opened.pop()


def _unclosed(bracket: Token) -> Mistake:
    return Mistake(f"this {bracket.value!r} is never closed; add {')' if bracket == '(' else ']'!r}", bracket.start_pos)


def _end_after(token: Token) -> Token:
    return Token("_END", "", token.end_pos, token.line, token.column, end_pos=token.end_pos)


def _statements(tokens: list[Token], starts_line: list[bool]) -> Iterator[Token]:
    opened: list[Token] = []
    previous: Token | None = None  # within the statement
    index = 0
    while index < len(tokens):
        token, width = tokens[index], 1
        if previous is not None and starts_line[index]:
            if opened and (_opening(tokens, starts_line, index) or _defines(tokens, index)):
                raise _unclosed(opened[-1])
            if not opened and _ends_before(previous, token):
                yield _end_after(previous)
                previous = None
        if previous is None:
            width = _opening(tokens, starts_line, index) or 1
        elif str(token) in LETTERS and previous.type in _BEFORE_NAME:
            _as_name(token)
        _track_brackets(opened, token)
        if token.type == "_END" and opened:
            raise _unclosed(opened[-1])
        yield token
        previous = None if token.type == "_END" else token
        index += width
    if opened:
        raise _unclosed(opened[-1])
    if previous is not None:
        yield _end_after(previous)


def _defines(tokens: list[Token], index: int) -> bool:
    return index + 1 < len(tokens) and tokens[index + 1].type == "DEFINE"

"""Text to syntax tree, with a message for each way in which that fails."""

from functools import cache, lru_cache
from importlib.resources import files

from lark import Lark, Token, Tree, UnexpectedToken

from stlgym.errors import suggest
from stlgym.stl.source import Mistake, shorten
from stlgym.stl.tokens import OPERAND_ENDS, ROLES, Roles

MAX_TEXT = 1_000_000  # characters
KEYWORDS = [word for word in [*ROLES, "require", "param"] if word.isidentifier() and len(word) > 1]
SYNONYMS = {"globally": "always", "finally": "eventually", "future": "eventually", "ln": "log"}  # of other tools
_CHAINS = {
    "IMPLIES": "tools disagree about a chain of '->'; add parentheses: a -> (b -> c), or (a -> b) -> c",
    "UNTIL": "tools disagree about a chain of until, since or unless; add parentheses: a until (b until c)",
    "COMPARE": "comparisons do not chain; write a < x and x < b",
}


@cache
def _parser() -> Lark:
    grammar = files("stlgym.stl").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", postlex=Roles(), propagate_positions=True)


@lru_cache(maxsize=8)  # a spec is often read again with other options
def parse(text: str) -> Tree:
    if len(text) > MAX_TEXT:
        raise Mistake(f"a spec may have at most {MAX_TEXT:,} characters; split it into several", MAX_TEXT)
    parser = _parser().parse_interactive(text)
    statement: list[Token] = []
    try:
        for token in parser.iter_parse():
            if statement and statement[-1].type == "_END":
                statement.clear()
            statement.append(token)
        return parser.feed_eof()
    except UnexpectedToken as error:
        raise _diagnose(statement[:-1], error.token, error.expected) from None


def _diagnose(before: list[Token], token: Token, expected: set[str]) -> Mistake:
    """What is wrong when `token` cannot follow the tokens `before` it in its statement."""
    found = repr(shorten(token)) if token else "the end of the statement"
    previous = before[-1] if before else None
    if token.type == "EQUALS" and before and before[0].type == "DECLARE":
        return Mistake("a declared signal takes no value; remove it, or write const float a = 1", token.start_pos)
    if token.type == "EQUALS" and "NUMBER" not in expected and not _in_window(before):
        return Mistake("'=' gives a name to something; to compare, write '=='", token.start_pos)
    if previous is None or previous.type not in OPERAND_ENDS:
        return _missing_operand(previous, token, found, expected)
    if before[0].type == "REQUIRE" and token.type == "COLON" and all(each.type != "COLON" for each in before):
        return Mistake("a requirement's name is one word, as in keep_apart, or is in `backticks`", before[1].start_pos)
    for word in (token, previous, before[0]):
        if word.type == "NAME" and word not in KEYWORDS and (hint := _keyword_like(word)):
            return Mistake(f"{shorten(word)!r} is not an operator{hint}", word.start_pos)
    if token.type == "OPEN_WINDOW":
        problem = "a window follows a temporal operator, as in always[0, 5]; a signal takes only [t]"
        return Mistake(f"{problem}, so for another time write next (...) or prev (...)", token.start_pos)
    found = found.removeprefix("the ")
    if _in_window(before):
        return Mistake(f"unexpected {found}; a window has two bounds, as in [0, 5] or [0, inf]", token.start_pos)
    if before[0].type == "_PARAM":
        return Mistake(f"unexpected {found}; write param a = 1, b = 0.5", token.start_pos)
    return Mistake(_CHAINS.get(token.type) or _misplaced(before, token, found), token.start_pos)


def _misplaced(before: list[Token], token: Token, found: str) -> str:
    if token.type in ("COLON", "DEFINE") or (before[0].type == "REQUIRE" and len(before) == 2):
        return f"unexpected {found}; write 'require name: formula' or 'name := formula', one on each line"
    if token.type == "_COMMA":
        return "unexpected ','; join formulas with 'and', and write decimals with a point"
    if token.type in ("CLOSE", "CLOSE_WINDOW"):
        return f"unexpected {found}; a '(' is closed by ')'"
    return f"expected an operator such as 'and', '<' or '*' before {found}"


def _missing_operand(previous: Token | None, token: Token, found: str, expected: set[str]) -> Mistake:
    wanted = "a formula" if "PREFIX" in expected else "a number or a signal" if "NUMBER" in expected else "a name"
    after = f" after {shorten(previous)!r}" if previous else ""
    message = f"expected {wanted}{after}, found {found}"
    if token.type == "COMPARE" and previous is not None and previous.type == "EQUALS":
        message += "; the comparisons are < <= > >= == !="
    for word in (token, previous):
        if word is not None and word.isidentifier() and word in ROLES and token.type != "_END":
            return Mistake(f"{message}; if {str(word)!r} is a signal, write `{word}`", token.start_pos)
    return Mistake(message, token.start_pos)


def _keyword_like(word: Token) -> str:
    meant = SYNONYMS.get(word.lower(), word.lower())
    return suggest(meant, KEYWORDS) if 2 <= len(word) <= 20 and (len(word) > 2 or word.isupper()) else ""


def _in_window(before: list[Token]) -> bool:
    return sum((token.type == "OPEN_WINDOW") - (token.type == "CLOSE_WINDOW") for token in before) > 0

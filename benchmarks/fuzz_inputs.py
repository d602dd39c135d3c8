"""What benchmarks/fuzz.py feeds to the parser and the loader: texts drawn from their grammars, and damaged bytes."""

import json
import re
import tomllib
from importlib.resources import files
from random import Random
from typing import Any

from stlgym.sim import scenario as schema
from stlgym.stl.tokens import OPENERS, ROLES

SPECS, SCENARIOS = (
    [path.read_text(encoding="utf-8") for path in sorted(files(package).glob(pattern))]
    for package, pattern in (("stlgym_specs", "*.stl"), ("stlgym_envs", "*.toml"))
)
EDGES = ["0", "-0.0", "-1", "1e-320", "1e-9", "0.001", "10000", "1e39", "1e308", "1e999", "inf", "-inf", "nan"]
EDGES += ["63", "64", "65", "256", "4096", "100000", str(2**31), str(2**63 - 1), str(2**64), "9" * 400, "9" * 5000]
LEGAL = ["0", "0.001", "0.001", "1", "1", "2", "7", "256", "10000", "10000", "-10000", "1e-320"]  # for some key
ODD = ["\0", "\r", "\n", "\t", "\x1b", "\x85", "\u00a0", "\u2028", "\ufeff", "\u202e", "²", "é", "٣", "😀", "\\", "~"]
ODD += ["`", '"', "'", "/*", "*/", "#", "//", "{", "}", "[", "]", "(", ")", "[t]", ".", ",", "=", "%", "/", ".stl"]
WORDS = [*ROLES, *OPENERS, "steps", "ms", "dist", "inside", "group", "ego", "x", "p0", "`a b`", *EDGES, *ODD]
SPELLINGS = {role: [alias for alias, (other, _) in ROLES.items() if other == role] for role, _ in ROLES.values()}
TOKEN = re.compile(r"\w+(?:\.\w+)*|\s+|.")


def damage_bytes(rng: Random, data: bytes, other: bytes) -> bytes:
    """A few flips, cuts, repeats, insertions and splices with `other`."""
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randint(0, len(data))
        piece = data[start : start + rng.choice([0, 1, 1, 2, 8, 64])]
        edits = [
            bytes(byte ^ 1 << rng.randrange(8) for byte in piece),
            b"",
            piece * rng.choice([2, 2, 3, 40, 1200]),
            rng.randbytes(1),
            rng.choice(WORDS).encode(),
            other[rng.randint(0, len(other)) :][: rng.randrange(40)],
        ]
        data = data[:start] + rng.choice(edits) + data[start + len(piece) :]
    return data


def damage_tokens(rng: Random, text: str) -> str:
    tokens = TOKEN.findall(text)
    at = rng.randrange(len(tokens))
    tokens[at] = rng.choice(EDGES if tokens[at][0].isdigit() else ["", rng.choice(tokens), rng.choice(WORDS)])
    return "".join(tokens)


class SpecWriter:
    """Draws well-formed specs, now and then with an extreme number, over given signals and shapes."""

    def __init__(self, rng: Random, signals: list[str], shapes: list[str]) -> None:
        self.rng, self.pick = rng, rng.choice
        self.numbers, self.shapes, self.formulas = list(signals), list(shapes), []

    def spec(self) -> str:
        lines = [self.definition(index) for index in range(self.pick([0, 0, 1, 3]))]
        heads = self.pick([[""], ["out = "], ["require "], ["require a: ", "require b: "], ["require a: always "]])
        lines += [f"{head}({self.formula(self.rng.randint(0, 4))})" for head in heads]
        return self.pick(["\n", ";", "\r\n", " // note\n"]).join(lines)

    def definition(self, index: int) -> str:
        known, line = self.pick(
            [
                (self.numbers, f"param p{index} = {self.constant()}"),
                (self.numbers, f"const float p{index} = {self.constant()}"),
                (self.numbers, f"p{index} := {self.number(2)}"),
                (self.shapes, f"p{index} := {self.shape(2)}"),
                (self.formulas, f"p{index} := {self.formula(2)}"),
            ]
        )
        known += [f"p{index}"] * 2
        return line

    def spell(self, *roles: str) -> str:
        return self.pick(SPELLINGS[self.pick(roles)])

    def constant(self) -> str:
        return self.pick(EDGES if self.rng.random() < 0.1 else ["0", "1", "2", ".5", "-3"])

    def window(self, operator: str) -> str:
        if ROLES[operator][1] in ("not", "next", "s_next", "prev", "s_prev") or self.rng.random() < 0.3:
            return operator
        low = self.pick([0, 0, 0, 1, 2, 5])
        high = self.pick(EDGES) if self.rng.random() < 0.1 else low + self.pick([0, 1, 3, 10])
        return f"{operator}[{self.pick([low] * 9 + [high])}{self.pick(',:')}{high}{self.pick(['', '', 's', ' steps'])}]"

    def number(self, depth: int) -> str:
        if depth <= 0 or self.rng.random() < 0.4:
            return self.pick([self.constant(), self.pick(self.numbers), self.pick(self.numbers)])
        a, b = self.number(depth - 1), self.number(depth - 1)
        calls = [
            f"{self.pick(['abs', 'sqrt', 'exp', 'log', '-'])}({a})",
            f"{self.pick(['min', 'max', 'pow'])}({a}, {b})",
        ]
        gap = f"dist({self.shape(0)}, {self.shape(depth - 1)})"
        return self.pick([*calls, gap, f"({a} {self.spell('SIGN', 'SIGN', 'TIMES', 'POWER')} {b})"])

    def shape(self, depth: int) -> str:
        if depth <= 0:
            return self.pick(self.shapes)
        kind, count = self.pick([("point", 2), ("circle", 3), ("box", 4), ("wall", 4), ("group", self.pick([0, 1, 3]))])
        part = self.shape if kind == "group" else self.number
        return f"{kind}({', '.join(part(depth - 1) for _ in range(count))})"

    def formula(self, depth: int) -> str:
        if depth <= 0:
            comparison = f"{self.number(2)} {self.spell('COMPARE')} {self.number(1)}"
            inside = f"inside({self.shapes[0]}, {self.shape(self.pick([0, 1]))})"
            return self.pick([comparison] * 5 + [inside, self.spell("TRUTH"), *self.formulas])
        kind, first = self.rng.random(), self.formula(depth - 1)
        if kind < 0.5:
            return f"{self.window(self.spell('PREFIX')) if kind > 0.05 else self.pick(['rise', 'fall'])} ({first})"
        operator = self.window(self.spell("UNTIL")) if kind < 0.7 else self.spell("AND", "OR", "IMPLIES", "IFF")
        return f"({first}) {operator} ({self.formula(self.rng.randrange(depth))})"


def spec_text(rng: Random) -> str:
    text = SpecWriter(rng, ["x", "y", "speed"], ["ego", "goal", "arena", "hazards", "movers"]).spec()
    return damage_tokens(rng, rng.choice([text, text, rng.choice(SPECS)])) if rng.random() < 0.3 else text


def scenario_text(rng: Random) -> str:
    """A shipped scenario with a few keys of the schema set, changed or removed."""
    values = tomllib.loads(rng.choice(SCENARIOS))
    values["steps"] = rng.choice([values["steps"], 400])
    if rng.random() < 0.4:
        values["shifts"] = {"tasks": [{}, {"mass": 2}, {"grip": 0.2}], "every": rng.choice([1, 2, 3, 400])}
        values["shifts"] |= {"when": rng.choice(["between", "within"]), "order": rng.choice(schema.ORDERS)}
    if rng.random() < 0.3:
        values["stl"] = SpecWriter(rng, ["speed", "ego.x"], ["ego", "arena", *values["shapes"]]).spec()
    for _ in range(rng.choice([1, 1, 2, 3])):
        table, model = rng.choice(_tables(rng, values))
        key = rng.choice([*model.model_fields, *(key for key in [*table] * 2 if key in model.model_fields)])
        table[key] = _value(rng, re.sub(r"FieldInfo\(.*?\]\)", "", str(model.model_fields[key].annotation)))
        if rng.random() < 0.05:
            del table[rng.choice(list(table))]
    return "".join(f"{key} = {_toml(value)}\n" for key, value in values.items())


def _tables(rng: Random, values: dict[str, Any]) -> list[tuple[dict, Any]]:
    """Each table that the scenario has, with its schema. One that it lacks may be added."""
    names = ["arena", "vehicle", "start", "movers", "leader", "sensing", "battery", "shifts"]
    values.setdefault(rng.choice(names[:6]), {})
    shapes, shifts = (table if isinstance(table := values.get(name), dict) else {} for name in ("shapes", "shifts"))
    tasks = shifts["tasks"] if isinstance(shifts.get("tasks"), list) else []
    tables = [(values, schema.Scenario), *((values.get(name), getattr(schema, name.title())) for name in names)]
    tables += [(shape, schema.Shape) for shape in shapes.values()] + [(task, schema.Task) for task in tasks[:2]]
    return [(table, model) for table, model in [*tables, (shifts or None, schema.Shifts)] if isinstance(table, dict)]


class Raw(str):
    """A TOML value as it is typed."""


def _value(rng: Random, declared: str) -> Any:
    """Mostly of a type that the annotation `declared` mentions, and mostly at an edge of its range."""

    def number() -> Raw:
        return Raw(rng.choice(LEGAL if rng.random() < 0.85 else EDGES))

    names = [*re.findall(r"'(\w+)'", declared), *schema.ORDERS, "ego", "goal", "a", "hazards", "", rng.choice(WORDS)]
    kinds = {
        "float": number(),
        "int": number(),
        "bool": rng.random() < 0.5,
        "str": rng.choice([rng.choice(names), rng.choice(WORDS) * rng.choice([1, 300])]),
        "Literal": rng.choice(names[:4]),
        "tuple[typing": rng.choice([[number()] * 2, [0, number()], [number(), number()], [[number(), number()]]]),
        "tuple[str": rng.choices(names, k=rng.choice([0, 2, 3])),
        "tuple[int": [rng.choice([0, 1, 2, number()]) for _ in range(rng.choice([0, 1, 4]))],
        "Task": [{"gain": number()}] * rng.choice([1, 2, 3, 64, 65]),
        "Surface": {"grip": number(), "drag": number()},
        "dict": {rng.choice([*names, "gap"]): rng.choice([number(), {"radius": 0.2}, {"kind": "point", "count": 0}])},
        "date": rng.choice([Raw("1979-05-27"), Raw("07:32:00"), [], {}, [[]], [{}]]),
    }
    fitting = [value for word, value in kinds.items() if word in declared]
    return rng.choice(fitting if fitting and rng.random() < 0.9 else list(kinds.values()))


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(str(key))} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return value if isinstance(value, Raw) else json.dumps(value, ensure_ascii=False)

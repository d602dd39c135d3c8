"""`stlgym check`: checks a spec, or scores a recorded log against it."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from stlgym.errors import InputError
from stlgym.files import check_output, own_or_shipped, replacing
from stlgym.stl.explanation import Explanation, plain
from stlgym.stl.source import shorten

if TYPE_CHECKING:
    from stlgym.stl.logs.log import Episode
    from stlgym.stl.spec import Spec

FORMAT = 1  # of the JSON report
SATISFIED, VIOLATED = 0, 1
LISTED_EPISODES = 10
PIPE_WIDTH = 400  # of a table that goes to a file or a pipe, so that a search finds each sentence on one line
Report = dict[str, Any]


@dataclass
class Command:
    """Score a log against a spec. Exits with 0 if it is satisfied, 1 if it is violated, and 2 on bad input."""

    spec: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="SPEC")]
    """The spec file, or the name of one that ships with stlgym, such as crossing.stl."""
    log: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="LOG")] = None
    """A CSV, TSV or NPZ file with a column for each signal. Without it, only the spec is checked."""
    dt: float | None = None
    """The time between rows. By default it comes from the time column."""
    ends: Literal["cut", "episode"] | None = None
    """What becomes of a window that passes the log's end. By default, as the log's `ends` column says, or else cut."""
    param: Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=VALUE")] = field(
        default_factory=list
    )
    """Overrides a parameter of the spec. May be repeated."""
    time: str | None = None
    """The time column, if it is not called time, timestamp or t; `none` ignores it."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the log leaves it in doubt."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON in place of the table."""
    plot: Path | None = None
    """Draw each requirement over time, into a PNG, PDF or SVG file."""
    force: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let --plot replace a file."""

    def run(self) -> int:
        from stlgym.stl.spec import Spec, load_untimed

        self.check_plot()
        self.spec = own_or_shipped(self.spec, "stlgym_specs", ".stl")
        params = dict(map(_setting, self.param))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            spec = load_untimed(self.spec, params) if self.dt is None else Spec.load(self.spec, self.dt, params)
            report = self.outline(spec) if self.log is None else self.score(spec, self.log, params)
        report["remarks"] += dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)
        if spec.unused:
            unused = shorten(", ".join(spec.unused), 200)
            report["remarks"].append(f"nothing uses {unused}; to check one, add a line: require {spec.unused[0]}")
        if self.json:
            print(json.dumps(plain({"format": FORMAT, **report}), indent=2))
        else:
            (_print_outline if self.log is None else _print_scores)(report)
        return SATISFIED if report.get("satisfied", True) else VIOLATED

    def check_plot(self) -> None:
        if self.plot is None:
            return
        from stlgym.stl.plot import FORMATS

        if self.log is None:
            raise InputError("--plot draws a log; give one after the spec")
        if self.plot.suffix.lower() not in FORMATS:
            raise InputError(f"cannot draw into {self.plot}: end its name in one of {', '.join(FORMATS)}")
        check_output(self.plot, self.force)

    def outline(self, spec: Spec) -> Report:
        remarks = spec.remarks
        return {
            "spec": str(self.spec),
            "signals": spec.program().signals,
            "params": spec.params,
            "dt": spec.dt,
            "requirements": [
                {"name": name, "horizon": float(f"{horizon:.12g}"), "remarks": remarks[name]}
                for name, horizon in spec.horizons.items()
            ],
            "remarks": [],
        }

    def score(self, spec: Spec, path: Path, asked: dict[str, float]) -> Report:
        from stlgym.stl.logs.log import read_log

        log = read_log(path, spec, self.dt, self.time, self.decimal)
        remarks, dt = list(log.remarks), log.dt or spec.dt
        if log.dt is None and any(episode.steps > 1 for episode in log.episodes):
            remarks.append("the log has no time column, so dt was taken to be 1; pass --dt or --time if that is wrong")
            dt = 1.0
        own = spec.params
        recorded = {name: value for name, value in log.params.items() if name not in asked and value != own[name]}
        remarks += [
            f"{name} = {value:g} as recorded in the log; for the spec's value, pass --param {name}={own[name]:g}"
            for name, value in recorded.items()
        ]
        spec = spec.replace(dt=dt, ends=self.ends or log.ends, params=recorded)
        explanations = [_explain(spec, episode) for episode in log.episodes]
        if self.plot:
            _draw(spec, log.episodes, explanations, path.name, self.plot)
        report = {
            "spec": str(self.spec),
            "log": str(path),
            "dt": spec.dt,
            "ends": spec.ends,
            "params": spec.params,
            "samples": sum(episode.steps for episode in log.episodes),
            "remarks": remarks,
        }
        if log.episodes[0].label is None:
            return report | explanations[0].to_dict()
        return report | _summary([episode.label for episode in log.episodes], explanations)


def _setting(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise InputError(f"--param takes a name and a number, as in --param gap=0.4, not {text!r}") from None


def _explain(spec: Spec, episode: Episode) -> Explanation:
    try:
        return spec.explain(episode.signals, episode.start)
    except InputError as error:
        if episode.label is None:
            raise
        raise InputError(f"episode {episode.label}: {error}") from None


def _worst(results: list[Any]) -> int:
    return min(range(len(results)), key=lambda index: (results[index].satisfied, results[index].robustness))


def _summary(labels: list[Any], explanations: list[Explanation]) -> Report:
    """Each requirement as it went in its worst episode, and then every episode in full."""
    requirements = []
    for findings in map(list, zip(*explanations, strict=True)):
        worst, held = _worst(findings), sum(finding.satisfied for finding in findings)
        requirements.append(findings[worst].to_dict() | {"episode": labels[worst], "episodes_satisfied": held})
    episodes = [{"episode": label, **each.to_dict()} for label, each in zip(labels, explanations, strict=True)]
    return explanations[_worst(explanations)].to_dict() | {"requirements": requirements, "episodes": episodes}


def _draw(spec: Spec, episodes: list[Episode], explanations: list[Explanation], title: str, path: Path) -> None:
    from stlgym.stl.plot import plot

    worst = _worst(explanations)
    if len(episodes) > 1:
        title += f", episode {episodes[worst].label} (the worst of {len(episodes)})"
    with replacing(path) as draft:
        plot(spec, episodes[worst].signals, explanations[worst], episodes[worst].start, title, draft)


def _print_outline(report: Report) -> None:
    rows = [(each["name"], f"{each['horizon']:g}") for each in report["requirements"]]
    lines = [f"signals: {', '.join(report['signals']) or 'none'}"]
    lines += [f"param {name} = {value:g}" for name, value in report["params"].items()]
    _print(("requirement", "horizon"), rows, [*lines, *_notes(report), f"{report['spec']} is a valid spec"])


def _print_scores(report: Report) -> None:
    episodes, rows = report.get("episodes", []), []
    for each in report["requirements"]:
        verdict, reason = _verdict(each["satisfied"]), each["reason"]
        if len(episodes) > 1:
            count = len(episodes) if each["satisfied"] else len(episodes) - each["episodes_satisfied"]
            verdict, reason = f"{verdict} in {count} of {len(episodes)}", f"episode {each['episode']}: {reason}"
        rows.append((each["name"], verdict, f"{float(each['robustness']):.6g}", reason))
    extent = f"{report['samples']} samples" + (f" in {len(episodes)} episodes" if len(episodes) > 1 else "")
    lines = [f"{_verdict(report['satisfied'])}: {extent}, dt = {report['dt']:.10g}, ends = {report['ends']}"]
    if len(episodes) > 1 and (broken := [str(each["episode"]) for each in episodes if not each["satisfied"]]):
        listed = ", ".join(broken[:LISTED_EPISODES]) + ", ..." * (len(broken) > LISTED_EPISODES)
        lines.append(f"{len(broken)} of {len(episodes)} episodes violate the spec: {listed}")
    _print(("requirement", "verdict", "robustness", "explanation"), rows, [*_notes(report), *lines])


def _verdict(satisfied: bool) -> str:
    return "satisfied" if satisfied else "VIOLATED"


def _notes(report: Report) -> list[str]:
    notes = list(report["remarks"])
    for each in report["requirements"]:
        where = f", episode {each['episode']}" if len(report.get("episodes", [])) > 1 else ""
        notes += [f"{each['name']}{where}: {remark}" for remark in each["remarks"]]
    return [f"note: {note}" for note in notes]


def _print(header: tuple[str, ...], rows: list[Any], lines: list[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    columns = [Column(title, justify="right" if title == "robustness" else "left", overflow="fold") for title in header]
    table = Table(*columns, box=box.SIMPLE_HEAD if console.is_terminal else None, show_edge=False, pad_edge=False)
    for row in rows:
        cells = [Text(cell) for cell in row]
        cells[1].highlight_words(["satisfied"], "green")
        cells[1].highlight_words(["VIOLATED"], "bold red")
        table.add_row(*cells)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
    print("", *lines, sep="\n")

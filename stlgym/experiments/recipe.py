"""An environment as plain data, which makes the same env anywhere, whatever became of the user's files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym

from stlgym.envs.options import SpecSource
from stlgym.envs.registration import CUSTOM_ID
from stlgym.envs.single import STLEnv
from stlgym.envs.wrapper import STLWrapper
from stlgym.errors import InputError
from stlgym.experiments.naming import RESERVED, find_scenario
from stlgym.sim.loading import load_scenario, scenario_keywords, validate
from stlgym.sim.scenario import Scenario
from stlgym.stl.spec import Spec

WRAPPER_KEYWORDS = ("signals", "dt", "steps", "params", "reward", "stop_on_violation", "stop_on_success", "reach")


@dataclass(frozen=True)
class Recipe:
    env: str  # a Gymnasium id
    scenario: dict[str, Any] | None  # with all overrides applied; None for another env, under STLWrapper
    options: dict[str, Any]  # the keywords that the scenario does not hold
    spec: str
    dt: float
    params: dict[str, float]

    @classmethod
    def of(cls, env: str, stl: SpecSource | None, options: Mapping[str, Any]) -> Self:
        """`env` is an id or a scenario file. With the option `signals` it is any Gymnasium env's id."""
        if "signals" not in options:
            return cls._read(CUSTOM_ID, load_scenario(find_scenario(env)), stl, options)
        if stl is None:
            raise InputError(f"{env} has no spec of its own: give one with --stl")
        return cls._read(env, None, stl, options)

    @classmethod
    def _read(cls, env: str, scenario: Scenario | None, stl: SpecSource | None, options: Mapping[str, Any]) -> Self:
        for name in options.keys() & RESERVED:
            raise InputError(f"a run's options cannot set {name!r}" + (": give it as stl" if name == "stl" else ""))
        with _make(env, scenario, stl, options, None) as made:
            held = ["params"] if scenario is None else scenario_keywords(scenario)
            rest = {name: value for name, value in options.items() if name not in held}
            if scenario is None:
                return cls(env, None, rest, made.stl.text, made.stl.dt, dict(options.get("params") or {}))
            values = made.scenario.model_dump(mode="json", exclude_unset=True, exclude={"stl", "params"})
            return cls(env, values, rest, made.stl.text, made.stl.dt, made.scenario.params)

    def changed(self, stl: SpecSource | None, options: Mapping[str, Any]) -> Self:
        """Under another spec, to which the old one's parameters do not carry over, or with other keywords."""
        if stl is None and not options:
            return self
        merged = {**self.options, **options}
        if stl is None:
            merged["params"] = self.params | (options.get("params") or {})
        if "signals" in self.options:
            merged["signals"] = self.options["signals"] | options.get("signals", {})
        return self._read(self.env, self._scenario(), self.stl if stl is None else stl, merged)

    def twin(self, other: Self) -> bool:
        """Whether the two differ at most in the file that they came from."""
        return replace(self, scenario={**(self.scenario or {}), "source": ""}) == replace(
            other, scenario={**(other.scenario or {}), "source": ""}
        )

    @property
    def stl(self) -> Spec:
        return Spec(self.spec, self.dt, self.params, "episode")

    def make(self, render_mode: str | None = None) -> Any:
        return _make(self.env, self._scenario(), self.stl, {**self.options, "params": self.params}, render_mode)

    def for_evaluate(self) -> tuple[Any, dict[str, Any]]:
        """The env and keywords that `evaluate` takes."""
        if self.scenario is None:
            return self.make, {}
        return self.env, {"scenario": self._scenario(), "stl": self.stl, **self.options, "params": self.params}

    def _scenario(self) -> Scenario | None:
        return None if self.scenario is None else validate(Scenario, self.scenario, "the stored scenario")


def _make(
    env: str,
    scenario: Scenario | None,
    stl: SpecSource | None,
    options: Mapping[str, Any],
    render_mode: str | None,
) -> Any:
    if scenario is not None:
        # Not through gym.make, which would take some settings for its own, and could cut an episode off unscored.
        return STLEnv(scenario, render_mode, stl=stl, **options)
    ours = {name: value for name, value in options.items() if name in WRAPPER_KEYWORDS}
    theirs = {name: value for name, value in options.items() if name not in ours}
    if render_mode is not None:  # an env that cannot draw may not take the keyword at all
        theirs["render_mode"] = render_mode
    try:
        inner = gym.make(env, **theirs)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise InputError(f"cannot make {env}: {error}") from None
    assert stl is not None
    return STLWrapper(inner, stl, **ours)

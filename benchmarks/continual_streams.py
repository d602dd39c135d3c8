"""Recorded streams of the continual experiment, and how a model of the vehicle is scored on them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd

from stlgym.agents.ego_model import LIVELY
from stlgym.agents.oracle import OracleAgent
from stlgym.sim.percept import Percept, read_observation

PROBE_EVERY = 20  # steps between measurements of the error, but for the first SETTLING after a shift
SETTLING = 40  # steps after a shift in which a router may still search
RECOVERED = 0.1  # m: an error that the planner's margins can take
STEADY = 5  # measurements in a row that must be so good
MAX_LISTED = 20  # changes of expert in one stay
YES = np.array([True])
_rng = np.random.default_rng(0)
PLANS = 0.4 * (_rng.normal(size=(1, 2, 32)) + _rng.normal(size=(4, 2, 32)).repeat(5, 0))  # [H, 2, K], smooth
PLANS = PLANS.clip(-1, 1).astype(np.float32)


class Transition(NamedTuple):
    before: Percept
    action: np.ndarray  # [1, 2]
    after: np.ndarray  # [1, 7]
    task: int
    truth: np.ndarray  # [2, K]: where PLANS really lead from `before`


def where_plans_lead(env: Any) -> np.ndarray:
    return env.unwrapped.simulator.imagine_ego(0, PLANS)[-1, :2].copy()


def error(model: Any, routing: Any, now: Percept, truth: np.ndarray) -> float:
    """The mean distance in metres between the imagined and the true ends of PLANS."""
    if hasattr(model, "imagine"):
        imagined = model.imagine(routing, now, PLANS)
    else:
        imagined = model.rollout(now.ego, PLANS[None], routing.expert, now.static)[0, -1, :2]
    return float(np.linalg.norm(imagined - truth, axis=0).mean())


def record(env: Any, steps: int, seed: int) -> list[Transition]:
    """The oracle drives with a small search, so the actions are a planner's: brisk on the way, slight at the goal."""
    agent, stream = OracleAgent(env, seed, planner={"plans": 64, "iterations": 1, "futures": 1}), []
    (observation, _), state = env.reset(seed=seed), None
    while len(stream) < steps:
        action, state = agent.predict(observation, state)
        truth = where_plans_lead(env)
        observation, _, terminated, truncated, info = env.step(action)
        after = read_observation(env.unwrapped.scenario, observation[None]).ego
        stream.append(Transition(state.percept, action[None], after, info.get("task", 0), truth))
        if terminated or truncated:
            (observation, _), state = env.reset(), None
    return stream


def record_tests(env_id: str, shifts: dict[str, Any], seed: int) -> list[list[Transition]]:
    """For each task, the first half of an episode that no model learns from."""
    envs = [gym.make(env_id, shifts=shifts, task=task) for task in range(len(shifts["tasks"]))]
    return [record(env, 100, 10**6 + seed) for env in envs]


class Log:
    """What a model did at each step of a stream."""

    def __init__(self, model: Any, tests: list[list[Transition]]) -> None:
        self.model, self.tests = model, tests
        self.tasks: list[int] = []
        self.experts: list[int] = []
        self.lively: list[bool] = []  # a vehicle that stands still shows no change of its thrusters
        self.errors: list[float] = []  # NaN where it was not measured
        self.when_left: dict[int, float] = {}  # each task's test error at the end of its first visit
        self._shifted = 0

    def add(self, routing: Any, now: Percept, action: np.ndarray, task: int, truth: np.ndarray) -> None:
        """Note the step that is taken with `routing`, before the model has learned from it."""
        if self.tasks and task != self.tasks[-1]:
            self._shifted = len(self.tasks)
            if self.tasks[-1] not in self.when_left:
                self.when_left[self.tasks[-1]] = self.test(self.tasks[-1])
        due = len(self.tasks) - self._shifted < SETTLING or len(self.tasks) % PROBE_EVERY == 0
        self.errors.append(error(self.model, routing, now, truth) if due else np.nan)
        self.tasks.append(task)
        self.lively.append(bool(np.linalg.norm(action) > LIVELY))
        self.experts.append(int(routing.expert[0]))

    def test(self, task: int) -> float:
        """The error on a task's held-out steps, which the model may route on but not learn from."""
        routing, errors = self.model.start(), []
        for index, step in enumerate(self.tests[task]):
            if index >= SETTLING and index % 10 == 0:
                errors.append(error(self.model, routing, step.before, step.truth))
            routing = follow(self.model, self.model.route, routing, step)
        return float(np.mean(errors))

    def visits(self) -> Iterator[dict[str, Any]]:
        """One row for each stay in a task. A task's own expert is the one in use when it was first left."""
        tasks, experts, errors = np.array(self.tasks), np.array(self.experts), np.array(self.errors)
        edges, owners = [0, *np.flatnonzero(np.diff(tasks)) + 1, len(tasks)], {}
        for start, stop in pairwise(edges):
            task, used, back = int(tasks[start]), experts[start:stop], int(tasks[start]) in owners
            own = used == owners.setdefault(task, used[-1])
            found, lively = int(own.argmax()) if own.any() else len(own), np.array(self.lively[start:stop])
            changes = np.flatnonzero(np.diff(used, prepend=-1))
            yield {
                "start": int(start),
                "steps": int(stop - start),
                "task": task,
                "returned": back,
                "found_after": found,
                "found_after_lively": lively[:found].sum(),
                "recall": own[SETTLING:].mean(),
                "recall_lively": own[lively][SETTLING:].mean() if lively.sum() > SETTLING else np.nan,
                "switches": np.count_nonzero(np.diff(experts[max(start - 1, 0) : stop])),
                "recovered_after": _recovery(errors[start:stop]),
                "error": pd.Series(errors[start:stop]).ffill().mean(),
                "error_when_left": np.nan if back else self.when_left.get(task, np.nan),
                "error_at_end": np.nan if back or not self.tests else self.test(task),
                "routing": " ".join(f"{at}:{used[at]}" for at in changes) if len(changes) <= MAX_LISTED else "",
            }

    def totals(self) -> dict[str, Any]:
        """Load and switches are those of the steps taken. Only prototypes have an attachment loss."""
        load = np.bincount(self.experts)
        row = {"experts": self.model.num_experts, "load_imbalance": load.max() * self.model.num_experts / load.sum()}
        if hasattr(self.model, "router"):
            statistics = self.model.router.statistics()._asdict()
            row |= {name: statistics[name] for name in ("mean_loss", "worst_decile_loss", "bound")}
        return row


def _recovery(errors: np.ndarray) -> int:
    """The steps until STEADY measurements in a row are good, or all the steps."""
    measured = np.flatnonzero(~np.isnan(errors))
    steady = np.convolve(errors[measured] < RECOVERED, np.ones(STEADY), "valid") == STEADY
    return int(measured[steady.argmax()]) if steady.any() else len(errors)


def follow(model: Any, take: Any, routing: Any, step: Transition) -> Any:
    if hasattr(model, "label"):
        model.label = step.task
    return take(routing, step.before.ego, step.action, step.after, step.before.static, YES)


def replay(model: Any, stream: list[Transition], tests: list[list[Transition]]) -> Log:
    log, routing = Log(model, tests), model.start()
    for step in stream:
        log.add(routing, step.before, step.action, step.task, step.truth)
        routing = follow(model, model.learn, routing, step)
    return log

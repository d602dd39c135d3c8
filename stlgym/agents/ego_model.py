"""The agent's model of its own vehicle: one small network for each task, chosen by the prototype router."""

import numpy as np
import torch

from stlgym.agents.ego_experts import ACCURATE, DEFAULT_CONFIG, LONG_FIT, EgoConfig, Experts, Step
from stlgym.agents.ego_fitting import Fit, costs, fit
from stlgym.agents.ego_kernels import PLAIN
from stlgym.agents.ego_network import ACTION, Static, Stored, Windows
from stlgym.agents.routing import GRACE, SCALE, WARY, Backlog, DynamicsRouter, Evidence, Observed, Routing
from stlgym.errors import InputError
from stlgym.nn.founding import Streams
from stlgym.nn.router import PrototypeRouter
from stlgym.sim.scenario import Scenario

__all__ = ["EgoConfig", "EgoModel", "Routing"]

Mask = np.ndarray

DELAY = 100  # steps that a transition waits before it trains a proven expert, in case a drift had begun
FEWEST, MISSES = 8, 0.2  # an unproven expert keeps so many windows at least, and may miss this share of them
CALM_BATCH = 64  # unsurprising steps move the prototype this many at a time, to spare calls of torch
EXPLAINED = 0.1  # surprises are no new task if training on them leaves less than this share of their cost
TRIALS = (5, 20)  # how many inaccurate steps must be waiting, for a proven expert to try them early
FAMILIAR = 20  # windows that an expert needs from a shape, before it is new ground no longer
ATTEMPTS = 5  # to explain surprises on new ground, each with more of them, before they found an expert
LIVELY = 0.15  # an action smaller than this shows too little of the vehicle to prove an expert
PROOF = 30  # accurate lively steps in a row that prove an expert. In a drift, none has so many
HANDOVER = 10  # an unproven expert gives way to a proven one whose streak is longer by this many


class EgoModel(Experts):
    """Learns the ego's dynamics from observed transitions alone, notices when they change, and forgets no task.

    A new expert is unproven: it trains at every miss and drops what it cannot reconcile, so it follows a drift.
    Once it has been accurate for a while it is proven. From then on a surprise goes to the founder, and not into it.
    """

    proven = Stored()  # [M] bool: its task has held still. The next expert takes the slot of one that is unproven
    streaks = Stored()  # [M]: each expert's accurate lively steps in a row, on the training stream

    def __init__(self, scenario: Scenario, seed: int = 0, config: EgoConfig = DEFAULT_CONFIG) -> None:
        super().__init__(scenario, seed, config)
        self.routes = DynamicsRouter(
            self.network.car,
            config.experts,
            config.gamma,
            np.random.default_rng([seed, 1]),
            patience=config.patience,
            confirm=config.confirm,
            margin=config.margin,
            resolution=SCALE * config.resolution,
        )
        self.proven, self.streaks = np.zeros(config.experts, bool), np.zeros(config.experts, np.int64)

    @property
    def router(self) -> PrototypeRouter:
        return self.routes.founder.router

    def start(self, batch: int = 1) -> Routing:
        """The routing of `batch` new streams, on the expert that was last active in training."""
        return self._routing(self.routes.founder.start(batch), self.routes.no_evidence(batch), Backlog())

    def ready(self, routing: Routing) -> np.ndarray:
        """[B] bool: whether each stream's expert is good enough to plan with."""
        return self.fitted_at[routing.expert] > 0

    def route(
        self, routing: Routing, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: Mask
    ) -> Routing:
        """Follow one transition of B streams, and learn nothing. Rows where `valid` is False are skipped."""
        valid = np.asarray(valid, bool)
        frames = self._frames(len(routing.expert), before, action, after, static, valid)
        if not self.fitted_at.any():
            return routing
        seen = self.routes.observe(self.network, self.weights, routing, frames, valid)
        if seen.points is None:
            return self._routing(seen.streams, seen.evidence, Backlog())
        streams = self.routes.founder.follow(seen.streams, seen.points)
        return self._routing(*self.routes.conclude(seen, streams), Backlog())

    def learn(
        self, routing: Routing, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: Mask
    ) -> Routing:
        """`route` for the one training stream (B = 1), which also stores, founds and trains."""
        if len(routing.expert) != 1:
            raise InputError(f"the ego model learns from one stream, not {len(routing.expert)}; route takes a batch")
        valid, expert, backlog = np.asarray(valid, bool), int(routing.expert[0]), routing.backlog
        frames = self._frames(1, before, action, after, static, valid)
        if not valid[0]:
            return routing._replace(backlog=backlog._replace(run=None))
        run = self._extend(backlog.run, frames[0])
        seen = self.routes.observe(self.network, self.weights, routing, frames, valid & self.proven[expert])
        if seen.surprising[0] and not (backlog.held and backlog.held[-1].surprising):
            run = frames[0]  # no window reaches back across a shift
        step = Step(run, float(seen.errors[0, expert]), bool(seen.surprising[0]))
        if not self.proven[expert]:
            return self._track(expert, step, seen.errors[0], backlog.held)
        if backlog.rest and not step.surprising:
            return self._routing(seen.streams, seen.evidence, backlog._replace(run=run, rest=backlog.rest - 1))
        backlog = backlog._replace(run=run, held=(*backlog.held, step))
        if step.surprising:
            return self._decide(expert, seen, backlog)
        if step.error > ACCURATE:
            backlog = self._hasten(expert, backlog)
        if seen.evidence.quiet[0] == GRACE:
            backlog = self._release(expert, backlog)
        return self._routing(seen.streams, seen.evidence, backlog)

    def _track(self, expert: int, step: Step, errors: np.ndarray, held: tuple[Step, ...]) -> Routing:
        """An unproven expert follows the vehicle until that holds still, or until a proven one does better."""
        streaks, action, old = self.streaks, step.frames[-2, ACTION], np.where(self.proven, errors, np.inf)  # [M]
        if step.error > self.config.resolution and old.min() < ACCURATE:
            if len(held) + 1 >= self.config.confirm:
                return self._hand_over(int(old.argmin()))
            return self.start()._replace(backlog=Backlog(held=(*held, step)))
        streaks[:] = (streaks + (action @ action > LIVELY**2)) * (errors < ACCURATE)
        if (streaks * self.proven).max() >= max(HANDOVER, streaks[expert] + 1):
            return self._hand_over(int((streaks * self.proven).argmax()))
        self._give(expert, [step], eager=True)
        if step.error > ACCURATE and self.fitted_at[expert]:
            self._move_on(expert)
        if streaks[expert] >= PROOF:
            self._prove(expert)
        return self.start()._replace(backlog=Backlog(step.frames))

    def _hand_over(self, expert: int) -> Routing:
        self.routes.founder.activate(expert)
        self.streaks[self.proven] = 0
        return self.start()._replace(backlog=Backlog(rest=DELAY))

    def _move_on(self, expert: int) -> None:
        """If no fit suits the whole replay, the vehicle has changed since its older half."""
        windows = self.replays.windows(expert)
        size = len(windows.lengths)
        if size >= 2 * FEWEST and self._misses(expert, windows).mean() > MISSES:
            self._train(expert, windows.take(slice(size // 2, None)), LONG_FIT)

    def _prove(self, expert: int) -> None:
        windows = self.replays.windows(expert)
        suits = ~self._misses(expert, windows)
        windows = windows.take(suits) if suits.any() else windows
        self._train(expert, windows, LONG_FIT)
        self.routes.absorb(self.network, self.weights[expert], expert, np.ascontiguousarray(windows.frames[:, :2]))
        self.proven[expert], self.streaks[:] = True, 0

    def _misses(self, expert: int, windows: Windows) -> np.ndarray:
        return np.linalg.norm(self.network.errors(self.weights[[expert]], windows)[0], axis=1) > ACCURATE

    def _hasten(self, expert: int, backlog: Backlog) -> Backlog:
        """What is merely new to an expert, such as a charger, need not wait."""
        missed = [step for step in backlog.held if step.error > ACCURATE]
        if len(missed) in TRIALS and self._explain(expert, missed):
            return backlog._replace(held=tuple(step for step in backlog.held if step.error <= ACCURATE))
        return backlog

    def _release(self, expert: int, backlog: Backlog) -> Backlog:
        """Give the expert the steps that have waited long enough."""
        due, held = backlog.held[:-DELAY], backlog.held[-DELAY:]
        calm = (*backlog.calm, *(step.frames[-2:] for step in due if not step.surprising))
        if len(calm) >= CALM_BATCH:
            self.routes.absorb(self.network, self.weights[expert], expert, np.stack(calm))
            calm = ()
        self._give(expert, due)
        return backlog._replace(held=held, calm=calm)

    def _decide(self, expert: int, seen: Observed, backlog: Backlog) -> Routing:
        """Whose the surprises are: the active expert's, an old one's, a new one's, or nobody's yet."""
        assert seen.points is not None
        streams, patience = seen.streams, self.config.patience
        surprises = [step for step in backlog.held if step.surprising][-ATTEMPTS * patience :]
        founding, leaving = streams.lost == patience - 1, streams.lead == self.config.confirm - 1
        new_ground = self._on_new_ground(expert, surprises[-1])
        if (founding or (leaving and new_ground)) and self._explain(expert, surprises):
            others = tuple(step for step in backlog.held if not step.surprising)
            return self.start()._replace(backlog=backlog._replace(held=others))
        if founding and new_ground and len(surprises) < ATTEMPTS * patience:
            streams = streams._replace(lost=torch.zeros_like(streams.lost))
        spare = next(iter(np.flatnonzero((self.fitted_at > 0) & ~self.proven).tolist()), None)
        streams, parent = self.routes.founder.learn(streams, seen.points, spare)
        if parent is not None:
            new = int(streams.expert)
            self.proven[new], self.streaks[:] = False, 0
            self._found(new, parent, surprises[-patience:])
            return self.start()._replace(backlog=Backlog(backlog.run))
        streams, evidence = self.routes.conclude(seen, streams)
        if streams.expert != expert:
            backlog = Backlog(rest=DELAY)
        return self._routing(streams, evidence, backlog)

    def _on_new_ground(self, expert: int, step: Step) -> bool:
        visits = self.replays.windows(expert).frames[:, 0, PLAIN:].sum(0)  # [C]
        return bool((visits[step.frames[-2, PLAIN:] > 0] < FAMILIAR).any())

    def _explain(self, expert: int, steps: list[Step]) -> bool:
        """Train on the steps if they contradict nothing that the expert knows, as on its first patch of ice."""
        weights, prior, known = self.weights[expert], self.priors[expert], self.replays.windows(expert)
        both = known.join(self._singles(steps))
        without, including = (costs(self.network, weights[None], prior, windows)[0] for windows in (known, both))
        trial = fit(self.network, weights, prior, both, LONG_FIT)
        if trial.cost - without > EXPLAINED * (including - without):
            return False
        self._adopt(expert, both, trial)
        return True

    def _adopt(self, expert: int, windows: Windows, result: Fit) -> None:
        first = not self.fitted_at.any()
        super()._adopt(expert, windows, result)
        if first:
            self.routes.founder.found(torch.zeros_like(self.router.prototypes[0]))
        self.routes.measure(self.network, result.weights, expert, raw=not self.proven[expert])

    def _routing(self, streams: Streams, evidence: Evidence, backlog: Backlog) -> Routing:
        expert = streams.expert.numpy().copy()
        untried = ~self.proven & (self.streaks < WARY)  # [M]
        return Routing(expert, (evidence.quiet < WARY) | untried[expert], streams, evidence, backlog)

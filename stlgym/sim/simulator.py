"""A batch of worlds of one scenario, with no spec."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stlgym.errors import InputError, ScenarioError, is_whole
from stlgym.sim.layout import DRAWN
from stlgym.sim.loading import validate
from stlgym.sim.packing import count_rows, pack_settings, row_of, signal_rows, vehicle_rows
from stlgym.sim.percept import Percept, observation_slices
from stlgym.sim.scenario import Scenario, Vehicle
from stlgym.sim.state import EGO, EGO_STATE, LANES
from stlgym.sim.stepping import ATTEMPTS, begin_worlds, observe_worlds, roll_ego, roll_movers, step_worlds

MAX_WORLDS = 1_000_000
TRIAL_LAYOUTS, TRIAL_ATTEMPTS = 16, 50
Seed = int | Sequence[int | None] | np.ndarray | None


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape))
    spare = np.zeros(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(shape)


def read_actions(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Contiguous finite float32 actions of the given shape."""
    try:
        values = np.asarray(actions)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the action must be an array of numbers of shape {shape}: {error}") from None
    if values.dtype.kind not in "iuf":
        raise InputError(f"the action must be an array of numbers of shape {shape}, not {actions!r:.80}")
    if values.shape != shape:
        raise InputError(f"the action must have shape {shape}, but has shape {values.shape}")
    if not np.isfinite(values).all():
        where = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
        raise InputError(f"action{list(where)} is {values[where]}: actions must be finite numbers in [-1, 1]")
    # The kernels clip too. Here it only keeps a wider type from overflowing.
    return np.ascontiguousarray(values if values.dtype == np.float32 else np.clip(values, -1.0, 1.0), np.float32)


class Simulator:
    """World i of a batch seeded s is, bit for bit, the only world of a simulator seeded s + i."""

    def __init__(self, scenario: Scenario, num_envs: int = 1) -> None:
        if not is_whole(num_envs) or not 1 <= num_envs <= MAX_WORLDS:
            raise InputError(f"the number of envs must be a whole number from 1 to {MAX_WORLDS:,}, not {num_envs!r}")
        self.scenario, self.num_envs = scenario, int(num_envs)
        self.settings = pack_settings(scenario)
        self.signal_rows = signal_rows(scenario)
        shapes = (*scenario.shapes, "arena")
        self._static_rows = {
            name: row
            for name, row in self.signal_rows.items()
            if name.partition(".")[0] in shapes or name == "movers.count"
        }
        self.slices = observation_slices(scenario)
        self._scratch = aligned_zeros(1, count_rows(scenario) * LANES)
        self._check(begin_worlds(self.settings, self._trial_block(), np.ones(TRIAL_LAYOUTS, bool), TRIAL_ATTEMPTS))
        self.state = aligned_zeros(-(-num_envs // LANES), self._scratch.size)  # [blocks, rows x LANES]
        self._row("arena_w")[:], self._row("arena_h")[:] = scenario.arena.width, scenario.arena.height
        self.set_vehicle()
        self.seed(secrets.randbits(63))

    def seed(self, seed: Seed, chosen: np.ndarray | None = None) -> list[int]:
        """Restart the sequence of episodes: from s + i in world i, or from a list with a seed or None for each.

        Returns the worlds that got a seed.
        """
        if seed is None:
            return []
        seeds: Any = seed.tolist() if isinstance(seed, np.ndarray) else seed
        seeds = range(int(seeds), int(seeds) + self.num_envs) if is_whole(seeds) else seeds
        fits = isinstance(seeds, range | list | tuple) and len(seeds) == self.num_envs
        if not fits or not all(one is None or (is_whole(one) and one >= 0) for one in seeds):
            raise InputError(f"seed must be a whole number >= 0, or a list of {self.num_envs}, not {seed!r:.80}")
        worlds = [k for k, one in enumerate(seeds) if one is not None and (chosen is None or chosen[k])]
        values = np.array([int(seeds[k]) % 2**64 for k in worlds], np.uint64)
        at = np.divmod(np.array(worlds, np.int64), LANES)
        for field, value in (("seed_low", values & 0xFFFFFFFF), ("seed_high", values >> 32), ("episode", 0)):
            self._row(field).view(np.uint32)[at] = value
        return worlds

    def reset(self, seed: Seed = None, chosen: np.ndarray | None = None) -> None:
        """Begin the next episode in every world, or where `chosen` [B] is set."""
        self.seed(seed, chosen)
        chosen = np.ones(self.num_envs, bool) if chosen is None else chosen
        self._check(begin_worlds(self.settings, self.state, chosen, ATTEMPTS))

    def step(self, actions: Any) -> None:
        """One step under actions [B, 2]. Without a spec an episode never ends."""
        step_worlds(self.settings, self.state, read_actions(actions, (self.num_envs, 2)))

    def observe(self) -> np.ndarray:
        """Observations [B, D], up to the clock."""
        out = np.empty((self.num_envs, self.slices["clock"].stop), np.float32)
        observe_worlds(self.settings, self.state, aligned_zeros(out.shape[1] * LANES), out)
        return out

    def signals(self) -> dict[str, np.ndarray]:
        """Every signal's true value now, [B]."""
        rows = self._table()[:, list(self.signal_rows.values())].swapaxes(0, 1).reshape(len(self.signal_rows), -1)
        return dict(zip(self.signal_rows, rows[:, : self.num_envs], strict=True))

    def set_vehicle(self, **values: Any) -> None:
        """Give every world the scenario's vehicle with these values replaced. Nothing that an agent reads changes."""
        own = self.scenario.vehicle
        vehicle = validate(Vehicle, own.model_dump() | values, "set_vehicle")
        if vehicle.kind != own.kind:
            raise ScenarioError(f"set_vehicle: kind cannot change: make another env with vehicle={vehicle.kind!r}")
        self.put_vehicles(vehicle.model_dump(), np.arange(len(self.state) * LANES))

    def put_vehicles(self, values: Mapping[str, Any], worlds: np.ndarray) -> None:
        """Give the worlds with these numbers [n] a Vehicle's values, each a number or an array [..., n]. Unchecked."""
        at = np.divmod(worlds, LANES)
        for field, value in vehicle_rows(values).items():
            self._row(field)[at] = value

    def steps_taken(self, index: int = 0) -> int:
        return int(self._world(index).view(np.uint32)[row_of(EGO, "step")])

    def truth(self, index: int = 0) -> Percept:
        """The true state of one world, as a percept with B = 1 that has no noise and misses nothing."""
        world, rows, names = self._world(index), self.signal_rows, self.scenario.mover_names
        static = {name: world[row : row + 1] for name, row in self._static_rows.items()}
        movers = world[[rows[f"{name}.{axis}"] for name in names for axis in "xy"]].reshape(1, len(names), 2)
        step = np.array([self.steps_taken(index)])
        return Percept(world[None, : len(EGO_STATE)], static, movers, np.ones((1, len(names)), bool), step)

    def imagine_ego(self, index: int, actions: np.ndarray) -> np.ndarray:
        """The ego's states [H, 7, K] after each step of K plans [H, 2, K], on one world's true dynamics."""
        actions = np.ascontiguousarray(actions, np.float32)
        if actions.ndim != 3 or actions.shape[1] != 2:
            raise InputError(f"plans must have shape [steps, 2, plans], not {actions.shape}")
        out = np.empty((len(actions), len(EGO_STATE), actions.shape[2]), np.float32)
        roll_ego(self.settings, self._world(index), self._scratch[0], actions, out)
        return out

    def imagine_movers(self, index: int, horizon: int, samples: int, key: int = 0) -> np.ndarray:
        """Movers' positions [H, N, 2, S] in S futures of one world: its true state and modes, with other draws."""
        out = np.empty((horizon, len(self.scenario.mover_names), 2, samples), np.float32)
        if out.size:
            roll_movers(self.settings, self._world(index), self._scratch[0], np.uint64(int(key) % 2**64), out)
        return out

    def _table(self) -> np.ndarray:
        return self.state.reshape(len(self.state), -1, LANES)  # [blocks, rows, LANES]

    def _row(self, field: str) -> np.ndarray:
        return self._table()[:, row_of(EGO, field)]  # [blocks, LANES]

    def _world(self, index: int) -> np.ndarray:
        if not is_whole(index) or not 0 <= index < self.num_envs:
            raise InputError(f"there is no env {index}: they are numbered 0 to {self.num_envs - 1}")
        return self.state[index // LANES, index % LANES :: LANES].copy()  # [rows]

    def _trial_block(self) -> np.ndarray:
        self._scratch.view(np.uint32).reshape(-1, LANES)[row_of(EGO, "seed_low")] = np.arange(LANES)
        return self._scratch

    def _check(self, stuck: int) -> None:
        if stuck != DRAWN:
            raise self.no_room(stuck)

    def no_room(self, stuck: int) -> ScenarioError:
        """The error for a layout in which shape (then mover) number `stuck` found no room."""
        scenario = self.scenario
        names = ["start", *(f"shapes.{member.prefix}" for member in scenario.members), *scenario.mover_names]
        if stuck > len(scenario.members):
            fix = "lower its distance from the ego, its berth or its speed, or have fewer obstacles"
        else:
            fix = "lower a count, size, clearance or apart, or widen its x and y or the arena"
        return ScenarioError(f"{scenario.source}: the layout cannot be drawn, as {names[stuck]} finds no room: {fix}")

"""One step of a block of worlds, and the entry points that run blocks without a spec."""

from typing import Any

import numpy as np

from stlgym.jit import kernel
from stlgym.sim.draws import mix, step_key
from stlgym.sim.layout import DRAWN, draw_layout
from stlgym.sim.movers import move, redraw_dwell
from stlgym.sim.sensing import observe, sense, write_observations
from stlgym.sim.state import LANES, ONE, Block, clip, inlined, open_block, routine
from stlgym.sim.vehicles import drive

ATTEMPTS = 5000  # at a layout; a scenario is accepted only if far fewer do


@inlined
def lanes_of(block: int, worlds: int) -> range:
    """The lanes in use in a block. Unsigned indices need no check for wrapping, so their loops vectorise."""
    return range(np.uint64(0), np.uint64(min(LANES, worlds - block * LANES)))


@inlined
def set_action(ego: Any, i: Any, first: Any, second: Any) -> None:
    ego.push_0[i], ego.push_1[i] = clip(first, -ONE, ONE), clip(second, -ONE, ONE)


@routine
def _tick(ego: Any, lanes: range) -> None:
    for i in lanes:
        ego.step[i] += np.uint32(1)
        ego.key[i] = step_key(ego, i)


@routine
def advance(block: Block, lanes: range) -> None:
    """One step of the true state, under the actions that were set."""
    _tick(block.ego, lanes)
    drive(block, lanes)
    move(block, lanes)


@kernel(_nrt=False)
def begin_worlds(packed: np.ndarray, state: np.ndarray, chosen: np.ndarray, attempts: int) -> int:
    """Begin the next episode where `chosen` [B] is set. Returns DRAWN, or the first thing that found no room."""
    for world in range(len(chosen)):
        if chosen[world]:
            block, i = open_block(packed, state[world // LANES]), np.uint64(world % LANES)
            stuck = draw_layout(block, i, attempts)
            if stuck != DRAWN:
                return stuck
            sense(block, range(i, i + np.uint64(1)))
    return DRAWN


@kernel(_nrt=False)
def step_worlds(packed: np.ndarray, state: np.ndarray, actions: np.ndarray) -> None:
    for b in range(len(state)):
        block, lanes = open_block(packed, state[b]), lanes_of(b, len(actions))
        own = actions[b * LANES :]
        for i in lanes:
            set_action(block.ego, i, own[i, 0], own[i, 1])
        advance(block, lanes)
        sense(block, lanes)


@kernel(_nrt=False)
def observe_worlds(packed: np.ndarray, state: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for b in range(len(state)):
        lanes = lanes_of(b, len(out))
        observe(open_block(packed, state[b]), rows, lanes)
        write_observations(rows, out.shape[1], out[b * LANES :], lanes)


@routine
def _copy_to_lanes(world: np.ndarray, words: np.ndarray) -> None:
    for row in range(np.uint64(len(world))):
        value = world[row]
        for i in range(np.uint64(LANES)):
            words[row * np.uint64(LANES) + i] = value


@kernel(_nrt=False)
def roll_ego(packed: np.ndarray, world: np.ndarray, words: np.ndarray, actions: np.ndarray, out: np.ndarray) -> None:
    """States `out` [H, 7, K] of copies of one world [rows] under `actions` [H, 2, K], with `words` as scratch."""
    block = open_block(packed, words)
    for first in range(0, actions.shape[2], LANES):
        lanes, at = lanes_of(first // LANES, actions.shape[2]), np.uint64(first)
        _copy_to_lanes(world, words)
        for h in range(len(actions)):
            for i in lanes:
                set_action(block.ego, i, actions[h, 0, at + i], actions[h, 1, at + i])
            drive(block, lanes)
            for row in range(out.shape[1]):
                for i in lanes:
                    out[h, row, at + i] = words[np.uint64(row * LANES) + i]


@kernel(_nrt=False)
def roll_movers(packed: np.ndarray, world: np.ndarray, words: np.ndarray, key: np.uint64, out: np.ndarray) -> None:
    """Positions `out` [H, N, 2, S] of the movers in copies of one world [rows], each with a seed of its own."""
    block = open_block(packed, words)
    for first in range(0, out.shape[3], LANES):
        lanes, at = lanes_of(first // LANES, out.shape[3]), np.uint64(first)
        _copy_to_lanes(world, words)
        for i in lanes:
            seed = mix(step_key(block.ego, i) ^ mix(mix(key) + at + i))
            block.ego.seed_low[i], block.ego.seed_high[i] = seed, seed >> np.uint64(32)
            for n in range(len(block.movers)):
                redraw_dwell(block, n, i, seed)
        for h in range(len(out)):
            _tick(block.ego, lanes)
            move(block, lanes)
            for n in range(len(block.movers)):
                for i in lanes:
                    out[h, n, 0, at + i], out[h, n, 1, at + i] = block.movers[n].x[i], block.movers[n].y[i]

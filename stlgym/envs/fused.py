"""The one kernel behind every environment: simulate, track the spec and observe, a block at a time."""

from typing import Any

import numpy as np
from numba import prange

from stlgym.jit import kernel
from stlgym.sim.layout import DRAWN, draw_layout
from stlgym.sim.sensing import observe, sense, write_observations
from stlgym.sim.state import LANES, Block, open_block, routine
from stlgym.sim.stepping import ATTEMPTS, advance, lanes_of, set_action
from stlgym.sim.vehicles import manoeuvre_action
from stlgym.stl.tracker import HOLD, RESTART, STEP, track_block

# A guide is one int64 array. After these numbers come the rows of the program's signals, then those to record.
WIDTH, DISCRETE, SENSED, OBLIGATIONS, VERDICTS, ROWS, RESULTS_AT, FEATURES_AT, SIGNALS, HEADER = range(10)
FINE = -1  # a kernel's result; one >= 0 is the tracker's code for a NaN, and NO_ROOM - k means that k found no room
NO_ROOM = -2
Index = np.uint64


@routine
def _simulate(block: Block, actions: np.ndarray, discrete: int, control: np.ndarray, lanes: range) -> int:
    """Lanes never differ but in RESTART: the others all STEP, or all HOLD."""
    stepping = False
    for i in lanes:
        stepping |= control[i] == STEP
    if stepping:
        for i in lanes:
            set_action(block.ego, i, actions[i, 0], actions[i, 1])
        if discrete:
            for i in lanes:
                set_action(block.ego, i, *manoeuvre_action(block, i, int(actions[i, 0])))
        advance(block, lanes)
        sense(block, lanes)
    for i in lanes:
        if control[i] == RESTART:
            stuck = draw_layout(block, i, ATTEMPTS)
            if stuck != DRAWN:
                return NO_ROOM - stuck
            sense(block, range(i, i + Index(1)))
    return FINE


@routine
def _gather_signals(guide: np.ndarray, words: np.ndarray, scratch: np.ndarray, lanes: range) -> None:
    width = Index(guide[WIDTH])
    if width == 1:
        for k in range(Index(guide[SIGNALS])):
            scratch[k] = words[Index(guide[Index(HEADER) + k] * LANES)]
        return
    for k in range(Index(guide[SIGNALS])):
        to, at = k * width, Index(guide[Index(HEADER) + k] * LANES)
        for i in lanes:
            scratch[to + i] = words[at + i]
        for i in range(Index(lanes.stop), width):  # padding repeats a real world, so that it makes no NaN of its own
            scratch[to + i] = words[at]


@routine
def _record(rows: np.ndarray, words: np.ndarray, ego: Any, traces: np.ndarray, lanes: range) -> None:
    for i in lanes:
        for k in range(Index(len(rows))):
            traces[i, ego.step[i], k] = words[Index(rows[k] * LANES) + i]


@routine
def _write_results(
    guide: np.ndarray, results: np.ndarray, features: np.ndarray, outcome: np.ndarray, first: int, lanes: range
) -> None:
    """The obligation state goes to the observation's rows, and the rest to `outcome`."""
    at = 0
    for row in range(guide[ROWS]):
        source = Index(row * guide[WIDTH])
        if guide[OBLIGATIONS] <= row < guide[VERDICTS]:
            to = Index((guide[SENSED] + row - guide[OBLIGATIONS]) * LANES)
            for i in lanes:
                features[to + i] = results[source + i]
        else:
            for i in lanes:
                outcome[Index(at), Index(first) + i] = results[source + i]
            at += 1


@kernel(_nrt=False)
def run_blocks(
    settings: np.ndarray,
    worlds: np.ndarray,
    guide: np.ndarray,
    plan: np.ndarray,
    tracked: np.ndarray,
    history: np.ndarray,
    control: np.ndarray,
    traces: np.ndarray,
    actions: np.ndarray,
    scratches: np.ndarray,
    outcome: np.ndarray,
    observations: np.ndarray,
    share: int,
) -> int:
    """Do what `control` says in one share of the blocks. There are as many shares as rows of `scratches`.

    Takes `actions` [B, 2]. Writes `outcome` [rows, B], and `observations` [B, D] except in lanes that HOLD.
    """
    scratch = scratches[share]
    results, features = scratch[guide[RESULTS_AT] :], scratch[guide[FEATURES_AT] :].view(np.float32)
    for b in range(len(worlds) * share // len(scratches), len(worlds) * (share + 1) // len(scratches)):
        block, lanes, first = open_block(settings, worlds[b]), lanes_of(b, len(actions)), b * LANES
        own, held = control[first:], Index(0)
        for i in lanes:
            held += Index(own[i] == HOLD)
        if held == lanes.stop:
            continue
        problem = _simulate(block, actions[first:], guide[DISCRETE], own, lanes)
        if problem == FINE:
            _gather_signals(guide, worlds[b], scratch, lanes)
            problem = track_block(plan, tracked, history, scratch, own, results, b)
        if problem != FINE:
            return problem
        if len(traces):
            _record(guide[HEADER + guide[SIGNALS] :], worlds[b], block.ego, traces[first:], lanes)
        observe(block, features, lanes)
        _write_results(guide, results, features, outcome, first, lanes)
        if held == 0:
            write_observations(features, observations.shape[1], observations[first:], lanes)
            continue
        for i in lanes:
            if own[i] != HOLD:
                write_observations(features, observations.shape[1], observations[first:], range(i, i + Index(1)))
    return FINE


@kernel(parallel=True)
def run_shares(
    settings: np.ndarray,
    worlds: np.ndarray,
    guide: np.ndarray,
    plan: np.ndarray,
    tracked: np.ndarray,
    history: np.ndarray,
    control: np.ndarray,
    traces: np.ndarray,
    actions: np.ndarray,
    scratches: np.ndarray,
    outcome: np.ndarray,
    observations: np.ndarray,
    problems: np.ndarray,
) -> None:
    """`run_blocks` on a thread for each share."""
    for share in prange(len(scratches)):
        problems[share] = run_blocks(
            settings, worlds, guide, plan, tracked, history, control, traces, actions, scratches, outcome, observations,
            np.int64(share),
        )  # fmt: skip

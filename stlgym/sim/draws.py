"""Counter-based random numbers: each is a hash of seed, episode, step and what it is for. Nothing is consumed."""

from typing import Any

import numpy as np

from stlgym.sim.state import inlined

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
STREAMS_PER_MOVER = 4
SWITCH, DROPOUT, NOISE_X, NOISE_Y = range(STREAMS_PER_MOVER)


@inlined
def mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def step_key(ego: Any, i: Any) -> np.uint64:
    """The key of all that is drawn in lane i at its present step."""
    seed = np.uint64(ego.seed_high[i]) << np.uint64(32) | np.uint64(ego.seed_low[i])
    moment = np.uint64(ego.episode[i]) << np.uint64(32) | np.uint64(ego.step[i])
    return mix(mix(seed + GOLDEN) + moment * GOLDEN)


@inlined
def bits(key: np.uint32, stream: int) -> np.uint32:
    """32 bits from the MurmurHash3 finaliser, which is narrow enough to share a vector loop with float32."""
    value = np.uint32(key + np.uint32(np.uint32(stream) * np.uint32(0x9E3779B9)))
    value = np.uint32((value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    value = np.uint32((value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ (value >> np.uint32(16)))


@inlined
def uniforms(word: np.uint32) -> tuple[np.float32, np.float32]:
    """Two numbers in [0, 1), of 16 bits each."""
    unit = np.float32(2.0**-16)
    return np.float32(np.int32(word >> np.uint32(16))) * unit, np.float32(np.int32(word & np.uint32(0xFFFF))) * unit


@inlined
def bell(word: np.uint32) -> np.float32:
    """Nearly normal, with mean 0 and variance 1: the scaled sum of four bytes."""
    pairs = np.uint32((word & np.uint32(0x00FF00FF)) + ((word >> np.uint32(8)) & np.uint32(0x00FF00FF)))
    total = np.int32((pairs & np.uint32(0xFFFF)) + (pairs >> np.uint32(16)))
    return (np.float32(total) - np.float32(510)) * np.float32(21845**-0.5)


@inlined
def uniform(key: np.uint64, stream: int, low: float, high: float) -> np.float32:
    share = np.float64(mix(key + np.uint64(stream + 1) * GOLDEN) >> np.uint64(11)) * 2.0**-53
    return np.float32(low + share * (high - low))

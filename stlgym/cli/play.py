"""`stlgym play`: drives an environment with the keyboard."""

from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stlgym.cli.task import Task, outcome
from stlgym.errors import InputError
from stlgym.render.scene import Overlay

if TYPE_CHECKING:
    from stlgym.render.window import Window

UP, DOWN, LEFT, RIGHT = {"up", "w"}, {"down", "s"}, {"left", "a"}, {"right", "d"}
GENTLE_KEYS, QUIT = {"left shift", "right shift"}, {"escape", "q"}
GENTLE = 0.45  # of full thrust
KEYS = "Arrows or WASD drive, gently with Shift. Space starts or pauses, R retries, N is the next layout, Esc quits."


def action_for(keys: set[str], car: bool) -> np.ndarray:
    """Throttle and steering for a car, and the direction of thrust for a point mass."""
    right, up = bool(keys & RIGHT) - bool(keys & LEFT), bool(keys & UP) - bool(keys & DOWN)
    power = GENTLE if keys & GENTLE_KEYS else 1.0
    if car:
        return np.array([power * up, -right], np.float32)
    return np.array([right, up], np.float32) * np.float32(power / max(np.hypot(right, up), 1))


@dataclass
class Command(Task):
    """Drive with the arrow keys or WASD, and watch each requirement's verdict."""

    def run(self) -> int:
        from stlgym.render.window import Window, has_display

        with self.make("rgb_array") as env:
            if not has_display():
                raise InputError("there is no display to open a window on; `stlgym render` draws episodes without one")
            print(KEYS, flush=True)
            with closing(Window("stlgym play", 1 / env.unwrapped.scenario.dt)) as window:
                seed: int | None = self.seed
                while seed is not None:
                    seed = _episode(env, window, seed)
        return 0


def _episode(env: Any, window: "Window", seed: int) -> int | None:
    """Play until the user leaves the episode, and give the next one's seed, or None to quit."""
    env.reset(seed=seed)
    car, paused, over = env.unwrapped.scenario.vehicle.kind == "car", True, False
    while True:
        hint = "R retries, N goes on" if over else "arrow keys drive" if paused else "Space pauses"
        env.unwrapped.overlay = Overlay(caption=f"Seed {seed}: {hint}")
        window.show(env.render())
        held, pressed = window.keys()
        if window.closed or pressed & QUIT:
            return None
        if pressed & {"r", "n"}:
            return seed + ("n" in pressed)
        paused = not paused if "space" in pressed else paused and not pressed & (UP | DOWN | LEFT | RIGHT)
        if not (paused or over):
            over = env.step(action_for(held | pressed, car))[2]  # a tap between two frames counts too
            if over:
                print(f"seed {seed}: {outcome(env)}", flush=True)

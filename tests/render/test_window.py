"""Real windows, on an X server of the tests' own."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import ImageGrab

from stlgym.render import theme

pytestmark = pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool")
PATIENCE = 300  # seconds; the first run compiles the kernels

TWO_WINDOWS = """
import gymnasium as gym, numpy as np, pygame, stlgym
from PIL import ImageGrab

first, second = (gym.make("stlgym/Crossing-v0", render_mode="human") for _ in range(2))
twin = gym.make("stlgym/Crossing-v0", render_mode="rgb_array")
for env in (first, second, twin):
    env.reset(seed=0)
for disturb in (first.close, pygame.quit, lambda: (pygame.quit(), pygame.display.init())):
    disturb()
    for env in (second, twin) * 3:
        env.step([1, 0])
    assert np.array_equal(ImageGrab.grab(), twin.render())
pygame.quit()
second.close()
"""


@pytest.fixture
def screen():
    """The environment of a process whose display is exactly as large as the window."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "800x480x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield os.environ | {"DISPLAY": f":{int(server.stdout.readline())}", "SDL_VIDEODRIVER": "x11"}
        finally:
            server.terminate()


def test_a_window_shows_the_frame_whatever_else_is_closed(screen):
    subprocess.run([sys.executable, "-c", TWO_WINDOWS], env=screen, check=True, timeout=PATIENCE)


def test_play_drives_with_the_keyboard(screen):
    def xdotool(*words):
        subprocess.run(["xdotool", *words], env=screen, check=True, timeout=PATIENCE)

    def wait_for(colour):
        """Until the first requirement's badge has this colour."""
        deadline = time.monotonic() + PATIENCE
        while game.poll() is None and time.monotonic() < deadline:
            badge = np.array(ImageGrab.grab((440, 38, 458, 54), xdisplay=screen["DISPLAY"]), int)
            if (np.abs(badge - colour).max(-1) < 10).any():
                return
            time.sleep(0.05)
        pytest.fail(f"the window never showed {colour}")

    command = [sys.executable, "-m", "stlgym", "play", "ReachAvoid", "--stl", "eventually ego.vx > 1"]
    with subprocess.Popen(command, env=screen, stdout=subprocess.PIPE, text=True) as game:
        try:
            wait_for(theme.SKY)
            xdotool("mousemove", "200", "200", "keydown", "Right")
            wait_for(theme.GREEN)
            xdotool("keyup", "Right", "key", "n")
            wait_for(theme.SKY)
            xdotool("key", "Escape")
            assert game.wait(PATIENCE) == 0
        finally:
            game.kill()
        assert "seed 0: satisfied" in game.stdout.read()

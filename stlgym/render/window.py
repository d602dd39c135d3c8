"""A window for frames, and its keyboard. Each Window is its own, and closing one leaves pygame running."""

import logging
import os

import numpy as np
import pygame

from stlgym.render.renderer import HEIGHT, WIDTH, surface_of


def has_display() -> bool:
    """Whether a window would be seen. Without a screen, SDL falls back to a driver that shows nothing."""
    try:
        pygame.display.init()
    except pygame.error:
        return False
    return pygame.display.get_driver() not in ("dummy", "offscreen", "evdev")


class Window:
    def __init__(self, title: str, fps: float) -> None:
        self.title, self.fps = title, fps
        self.closed = False  # by the user or by `close`; frames are dropped from then on
        self._window: pygame.Window | None = None
        self._clock = pygame.time.Clock()
        if not has_display():
            self.closed = True
            if "SDL_VIDEODRIVER" not in os.environ:
                logging.getLogger("stlgym").warning(
                    'There is no display, so render_mode="human" shows nothing. Use "rgb_array" to get frames.'
                )

    def show(self, pixels: np.ndarray) -> None:
        """Show a frame [height, width, 3], and wait until the next one is due."""
        if self.closed:
            return
        window = self._open()
        window.get_surface().blit(surface_of(pixels), (0, 0))
        window.flip()
        self._clock.tick(self.fps)
        for event in pygame.event.get(pygame.WINDOWCLOSE):
            if event.window is window:
                self.close()
            elif event.window is not None:
                pygame.event.post(event)  # another Window's

    def _open(self) -> pygame.Window:
        """The window, made anew if other code has quit pygame since the last frame."""
        if self._window is None or not pygame.display.get_init():
            pygame.display.init()
            self._window = pygame.Window(self.title, (WIDTH, HEIGHT))
        return self._window

    def close(self) -> None:
        if self._window is not None:
            self._window.destroy()
        self._window, self.closed = None, True

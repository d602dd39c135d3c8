"""A window for frames, and its keyboard. Each Window is its own, and closing one leaves pygame running."""

import logging
import os
import sys

import numpy as np
import pygame

from stlgym.render.renderer import HEIGHT, WIDTH, surface_of


def has_display() -> bool:
    """Whether a window would be seen. Without a screen, SDL falls back to a driver that shows nothing."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
        return False  # without asking SDL, whose search prints errors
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
        self._held: set[str] = set()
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

    def keys(self) -> tuple[set[str], set[str]]:
        """The names of the keys that are held now, and of those that went down since the last call."""
        pressed = set()
        for event in pygame.event.get():
            if event.type == pygame.KEYDOWN:
                pressed.add(pygame.key.name(event.key))
                self._held.add(pygame.key.name(event.key))
            elif event.type == pygame.KEYUP:  # SDL also sends one for each held key when the focus is lost
                self._held.discard(pygame.key.name(event.key))
            elif event.type == pygame.WINDOWCLOSE:
                pygame.event.post(event)  # for `show`
        return set(self._held), pressed

    def _open(self) -> pygame.Window:
        """The window, made anew if other code has quit pygame since the last frame."""
        if self._window is None or not pygame.display.get_init():
            self._forget()
            pygame.display.init()
            self._window = pygame.Window(self.title, (WIDTH, HEIGHT))
            pygame.register_quit(self._forget)
        return self._window

    def _forget(self) -> None:
        self._window = None

    def close(self) -> None:
        if self._window is not None:
            self._window.destroy()
        self._window, self.closed = None, True

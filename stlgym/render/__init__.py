"""Drawing of plain state. `scene`, `theme` and `video` import no pygame; the other modules do."""

import os

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame reads it at import, to print a banner or not
os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or a process that has opened a window ignores SIGTERM

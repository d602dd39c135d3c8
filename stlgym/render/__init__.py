"""Drawing of plain state. `scene`, `theme` and `video` import no pygame; the other modules do."""

import os

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame reads it at import, to print a banner or not

"""The `contrafuse` command. Heavy imports wait until a command runs, so that `--help` is instant."""

import atexit
import gc

from .ask import ask
from .calibrate import calibrate
from .console import application, launch
from .run import run
from .serve import serve

app = application("Contrastive decoding for vision-language models.")
app.command()(ask)
app.command()(run)
app.command()(serve)
app.command()(calibrate)


def main() -> None:
    # torch and transformers make a million lasting objects, and sweeping them is a fifth of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    launch(app)

"""The `contrafuse` command. Heavy imports wait until a command runs, so that `--help` is instant."""

from contrafuse.cli.ask import ask
from contrafuse.cli.calibrate import calibrate
from contrafuse.cli.console import application, launch
from contrafuse.cli.run import run

app = application("Contrastive decoding for vision-language models.")
app.command()(ask)
app.command()(run)
app.command()(calibrate)


def main() -> None:
    launch(app)

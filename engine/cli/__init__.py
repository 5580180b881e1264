"""The `contrafuse` command. Heavy imports wait until a command runs, so that `--help` is instant."""

from contrafuse.cli.ask import ask
from contrafuse.cli.console import application, launch

app = application("Contrastive decoding for vision-language models.")
app.command()(ask)


def main() -> None:
    launch(app)

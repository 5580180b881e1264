"""The `contrafuse-bench` command. Heavy imports wait until a command runs, so that `--help` is instant."""

import sys

from contrafuse.cli.console import application, launch, note

from .latency.command import drafts, kernels, latency, serve, shell, throughput
from .quality.commands import chair, mme, pope, tone, tune

app = application("Measure contrafuse's speed, and what its methods do to the answers.")
app.command()(latency)
app.command()(shell)
app.command()(serve)
app.command()(throughput)
app.command()(drafts)
app.command()(kernels)
app.command()(pope)
app.command()(chair)
app.command()(mme)
app.command()(tone)
app.command()(tune)


def main() -> None:
    try:
        launch(app)
    except ModuleNotFoundError as error:
        if error.name not in ("scipy", "inflect"):
            raise
        note(f"error: this benchmark needs {error.name}; in contrafuse's folder, run pip install '.[bench]'")
        sys.exit(2)

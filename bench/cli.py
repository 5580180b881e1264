"""The `contrafuse-bench` command. Heavy imports wait until a command runs, so that `--help` is instant."""

from contrafuse.bench.latency.command import latency
from contrafuse.cli.console import application, launch

app = application("Measure contrafuse's speed, and what its methods do to the answers.")
app.command()(latency)


def main() -> None:
    launch(app)

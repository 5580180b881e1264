"""The method "tuned", and beside it the winners of `contrafuse-bench tune` on some checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ..method_file import MethodFile
from ..plan import Context, Method, Plan

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Tuned(Method):
    """Stands for the method in the loaded checkpoint's file."""

    name = "tuned"
    settings: tuple[str, ...] = ()
    """The `key=value` texts of `--set`, which wait until the method is known."""

    def plan(self, context: Context) -> Plan:
        return self.method_for(context.checkpoint()).plan(context)

    def method_for(self, checkpoint: str | None) -> Method:
        from ..registry import configured, resolve  # The registry imports this class.

        files = {path: MethodFile.read(path).tuned_on for path in sorted(FOLDER.glob("*.json"))}
        for path, tuned_on in files.items():
            if checkpoint and tuned_on.get("checkpoint") == checkpoint:
                method = configured(resolve(path), self.settings)
                assert isinstance(method, Method), "a gate is not shipped, since it lowers to no plan"
                return method
        known = ", ".join(str(tuned_on.get("model")) for tuned_on in files.values())
        raise InputError(
            f"tuned: no method was tuned for these weights{known and f' (only for {known})'}; "
            "run `contrafuse-bench tune` on this model, and give the method file that it writes"
        )

import importlib
import sys
import types
from functools import partial

import pytest
import torch

import contrafuse as cf
from contrafuse.methods.registry import METHODS, describe

FILES = {
    "own_base.py": "import contrafuse as cf\nclass Base(cf.Method):\n"
    "    def plan(self, context):\n        return cf.Plan(beta=0.5)\n",
    "own_tools/__init__.py": "",
    "own_tools/scale.py": "def scale():\n    from .numbers import SCALE\n    return 0.5 * SCALE\n",
    "own_tools/numbers.py": "SCALE = 0.5\n",
    "own_rule.py": "def rule(text, task, least=0):\n    return text * int(0.5)\n"
    "class Rule:\n    def __call__(self, text, task):\n        return text\n"
    "    def __repr__(self):\n        return 'Rule()'\n",
    "own_method.py": """
from dataclasses import dataclass
import contrafuse as cf
import torch
import own_tools.scale
from own_base import Base

@dataclass(frozen=True)
class Mine(Base):
    def weight(self):
        return 0.5 * own_tools.scale.scale()

@dataclass(frozen=True)
class Inner(cf.TPCD):
    pass
""",
    "own_unrelated.py": "x = 0.5\n",
}
CELL = """
from dataclasses import dataclass
import contrafuse as cf
LIMIT = 0.1
def helper(step):
    return 0.2 if step in {"a", "b", "c"} else LIMIT

@dataclass(frozen=True)
class Mine(cf.Method):
    name = "mine"
    scale = 0.3
    @staticmethod
    def mask():
        return 0.4
    def plan(self, context):
        return cf.Plan((cf.Contrast(cf.Variant("v", query="?"), lambda step: 0.5 * helper(step)),))
"""


@pytest.fixture
def described(tmp_path_factory):
    """Describes a method from a new copy of the files, in which one file's text may be edited."""

    def described(make, edited=None, newline="\n"):
        folder = tmp_path_factory.mktemp("project")
        for name, text in FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(
                text.replace("0.5", "0.6") if name == edited else text, newline=newline
            )
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            try:
                method, rule, _ = map(importlib.import_module, ("own_method", "own_rule", "own_unrelated"))
                return describe(make(method, rule))
            finally:
                for name in [name for name in sys.modules if name.startswith("own_")]:
                    del sys.modules[name]

    return described


@pytest.mark.parametrize(
    ("make", "edited"),
    [
        (lambda method, rule: method.Mine(), "own_method.py"),
        (lambda method, rule: method.Mine(), "own_base.py"),
        (lambda method, rule: method.Mine(), "own_tools/scale.py"),
        (lambda method, rule: method.Mine(), "own_tools/numbers.py"),
        (lambda method, rule: cf.GatedTPCD(tpcd=method.Inner()), "own_method.py"),
        (lambda method, rule: cf.GatedTPCD(commitment=rule.rule), "own_rule.py"),
        (lambda method, rule: cf.GatedTPCD(commitment=partial(rule.rule, least=2)), "own_rule.py"),
        (lambda method, rule: cf.GatedTPCD(commitment=rule.Rule()), "own_rule.py"),
        (lambda method, rule: cf.GatedTPCD(commitment=rule.Rule().__call__), "own_rule.py"),
    ],
    ids=["class", "base", "import", "constant", "nested", "function", "partial", "instance", "bound"],
)
def test_a_description_changes_with_the_code_and_with_nothing_else(described, make, edited):
    original = described(make)
    assert described(make, edited) != original
    assert described(make, "own_unrelated.py", newline="\r\n") == original


@pytest.mark.parametrize("number", ["0.1", "0.2", "0.3", "0.4", "0.5"])
def test_a_method_from_a_notebook(number, monkeypatch):
    def described(source):
        module = types.ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        exec(source, vars(module))
        return describe(module.Mine())

    assert (
        described(CELL) == described(f"\n\nresults = [1]\n{CELL}") != described(CELL.replace(number, "0.9"))
    )


def test_built_in_methods_have_no_digest_so_that_runs_outlive_an_upgrade():
    for method in [*(kind() for kind in METHODS.values()), cf.GatedTPCD(commitment=torch.flip)]:
        assert "code_sha256" not in describe(method)

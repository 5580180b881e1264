"""Rules for the tree as a whole."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import zoo

import contrafuse as cf
from contrafuse.bench.page.tables import filled

ROOT = Path(__file__).parents[1]
# A module may import from its own level and from those below it.
LEVELS = [
    {"bench"},
    {"demo"},
    {"cli"},
    {"integrations", "server"},
    {"datasets"},
    {"api", "__init__"},
    {"engine"},
    {"analysis", "chat_request", "loading"},
    {"runtime"},
    {"workers"},
    {"prompts"},
    {"methods"},
    {"ops"},
    {"triton_kernels"},
    {"internals", "decoding"},
    {"rules", "errors", "lru", "qformer", "scene", "thoughts", "text_files", "_cpu"},
]
PACKAGES = {
    "engine": "contrafuse",
    "bench": "contrafuse.bench",
    "triton_kernels": "contrafuse.triton_kernels",
}
SOURCES = [path for folder in PACKAGES for path in (ROOT / folder).rglob("*.py")]


def imports(path, relative=True):
    folder, *inner, _ = path.relative_to(ROOT).parts
    package = ".".join([PACKAGES[folder], *inner])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (relative or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    level = {name: at for at, names in enumerate(LEVELS) for name in names}
    for path in SOURCES:
        folder, first, *_ = path.relative_to(ROOT).parts
        own = Path(first).stem if folder == "engine" else folder
        for name in imports(path):
            top, part, *_ = [*name.split("."), ""]
            if top == "contrafuse":
                assert level[own] <= level.get(part, level["api"]), f"{path} imports {name}"
            if own in ("triton_kernels", "rules"):
                allowed = top in {"torch", "triton", *sys.stdlib_module_names} or part in (own, "rules")
                assert allowed, f"{path} imports {name}"


def test_no_benchmark_modules_import_each_other_in_a_circle():
    modules = {}
    for path in SOURCES:
        folder, *inner = path.relative_to(ROOT).with_suffix("").parts
        if folder == "bench":
            modules[".".join([PACKAGES[folder], *inner])] = path
    uses = {
        name: {own for used in imports(path) for own in (used, used.rpartition(".")[0]) if own in modules}
        for name, path in modules.items()
    }
    assert len(list(TopologicalSorter(uses).static_order())) == len(modules)


def test_imports_within_a_folder_are_relative():
    """An editor then resolves them in a fresh clone, where the package has no folder of its own name."""
    for path in SOURCES:
        for name in imports(path, relative=False):
            top, part, *_ = [*name.split("."), ""]
            folder = part if part in PACKAGES else "engine"
            assert top != "contrafuse" or folder != path.relative_to(ROOT).parts[0], f"{path} imports {name}"


def test_the_baseline_shares_nothing_with_the_engine():
    for path in (ROOT / "bench/baseline").glob("*.py"):
        ours = [name for name in imports(path) if name.startswith("contrafuse")]
        assert all(name.startswith("contrafuse.bench.baseline") for name in ours), path


def test_help_loads_no_heavy_library_and_importing_changes_no_global_state():
    script = """
import sys
import contrafuse.cli, contrafuse.bench.cli
assert not {"torch", "transformers", "numpy"} & set(sys.modules)

import logging, os, random, warnings, PIL.Image, torch, transformers
from transformers import AttentionInterface, AutoModelForImageTextToText, AutoProcessor
from transformers.generation import utils

def state():
    return (
        dict(os.environ), list(warnings.filters), list(logging.root.handlers), list(sys.path),
        random.getstate(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.backends.cudnn.allow_tf32, PIL.Image.MAX_IMAGE_PIXELS, transformers.logging.get_verbosity(),
        list(AttentionInterface()),
    )

before = state()
from contrafuse import *
assert state() == before
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
# These have tests of their own, with the files and kernels that their examples need.
EXAMPLES = [
    page
    for page in PAGES
    if "```python" in page.read_text() and page.stem not in ("kernels", "datasets", "recipes")
]


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_docs_examples_run(page, tiny_checkpoint, tmp_path, monkeypatch):
    """On a tiny model, in a folder with the name of the one on the Hub."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(tiny_checkpoint)
    zoo.picture(0).save("photo.jpg")
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert isinstance(names["engine"], cf.Engine)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings], target


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "docs/performance.md"], ids=lambda page: page.name
)
def test_the_speed_tables_are_those_of_the_stored_runs(page):
    assert "<!-- end -->" in page.read_text()
    assert filled(page.read_text(), ROOT / "docs/performance") == page.read_text()

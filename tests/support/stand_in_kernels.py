"""A Hub cache of kernels in plain torch, under the names that transformers maps its layers to."""

import json

LAYERS = """
import torch
from torch import nn
from torch.nn import functional as F

calls = []


class LigerRMSNorm(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        calls.append("norm")
        return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def activation(function):
    def forward(self, x):
        calls.append("activation")
        return function(x)

    return type("Activation", (nn.Module,), {"forward": forward, "can_torch_compile": True})


Silu = activation(F.silu)
Gelu = activation(F.gelu)
GeluTanh = activation(lambda x: F.gelu(x, approximate="tanh"))
QuickGELU = activation(lambda x: x * torch.sigmoid(1.702 * x))


class apply_rotary_transformers(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        calls.append("rotary")
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        halves = [x.chunk(2, -1) for x in (q, k)]
        return [x * cos + torch.cat([-high, low], -1) * sin for x, (low, high) in zip((q, k), halves)]
"""


def write_kernel(folder, name, version=1):
    """A repository's files. `name` must be new to the process, which imports each kernel once."""
    build = folder / "build/torch-universal"
    build.mkdir(parents=True)
    (build / "__init__.py").write_text("from . import layers\n")
    (build / "layers.py").write_text(LAYERS)
    metadata = {
        "name": name,
        "id": f"_{name.replace('-', '_')}_stand_in",
        "version": version,
        "license": "MIT",
    }
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    (build / "metadata.json").write_text(json.dumps(metadata))
    return folder


def write_cached_kernel(cache, repo_id, version):
    """The same, as `kernels` finds it offline after a download."""
    folder, commit = cache / f"kernels--{repo_id.replace('/', '--')}", f"{version:040d}"
    write_kernel(folder / "snapshots" / commit, f"{repo_id.partition('/')[2]}-v{version}", version)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / f"refs/v{version}").write_text(commit)

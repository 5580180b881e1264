import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels and tiny models run."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")

import functools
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


@pytest.fixture(scope="session")
def engine_for(device):
    """Wraps a family's tiny model, which all tests share, in a new engine."""
    import zoo

    from contrafuse import Engine

    @functools.cache
    def placed(family):
        model, processor = zoo.build(family)
        return model.to(device), processor

    # cuDNN would run the towers' patch convolutions in TF32, by algorithms that depend on the batch.
    torch.backends.cudnn.allow_tf32 = False
    return lambda family="idefics3", **settings: Engine(*placed(family), **settings)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A folder that `from_pretrained` loads."""
    import zoo

    folder = tmp_path_factory.mktemp("checkpoint")
    for part in zoo.load("idefics3"):
        part.save_pretrained(folder)
    return folder

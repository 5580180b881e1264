import gc
from unittest.mock import Mock

import pytest
import torch

from contrafuse.triton_kernels.capture import capture


@pytest.mark.parametrize("enabled", [True, False])
def test_a_failed_capture_ends_and_leaves_the_collector_as_it_was(monkeypatch, request, enabled):
    graph, collecting = Mock(), []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    with pytest.raises(ZeroDivisionError):
        capture(lambda: collecting.append(gc.isenabled()) or 1 / 0)
    assert (collecting, gc.isenabled(), graph.capture_end.call_count) == ([False], enabled, 1)

"""The public calls. tests/ops/test_step.py checks the arithmetic behind them."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from step_cases import CASES, firing, lens_for, logits, normal

from contrafuse import triton_kernels as kernels
from contrafuse.ops import torch_step
from contrafuse.triton_kernels import Decision, Hesitation, Lens, Row, Rules

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on lanes that are masked
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


def defined(inputs):
    """The torch definition's record."""
    record = torch.empty(len(inputs.rows), 7, device=inputs.main.device)
    torch_step.step(inputs.main, inputs.others, Rules(inputs.rows, record.device), inputs.lens, None, record)
    return record


def test_contrast_gives_scores_or_the_pick(device):
    main, others = logits(300)[0].to(device), normal(2, 2, 300, seed=2).to(device)
    scores = main + 0.5 * (main - others[0]) + 2.0 * (main - others[1])
    scores[main < main.topk(9).values[:, -1:]] = -math.inf
    torch.testing.assert_close(kernels.contrast(main, others, [0.5, 2.0], plausible_k=9), scores)
    assert torch.equal(kernels.contrast(main, others, [0.5, 2.0], plausible_k=9, pick=True), scores.argmax(1))
    torch.testing.assert_close(kernels.contrast(main, others[0]), 2 * main - others[0])


def test_contrast_names_a_wrong_shape(device):
    with pytest.raises(ValueError, match=r"others has shape \[2, 30\].*\[2, 2, 30\]"):
        kernels.contrast(*(tensor.to(device) for tensor in logits(30)), [1.0, 1.0])


def test_an_invalid_row_is_marked_and_its_neighbour_is_not(device):
    main, others = (tensor.to(device) for tensor in logits(30))
    main[0, 3] = math.nan
    lens = Lens(normal(3, 2, 30, seed=3).to(device), None)
    assert kernels.contrast(main, others).isnan().sum(1).tolist() == [30, 0]
    assert kernels.contrast(main, others, pick=True).tolist() == [-1, (2 * main - others)[1].argmax().item()]
    assert kernels.hesitation(main, lens).isnan().tolist() == [True, False]


def test_hesitation_watches_every_layer_unless_told_otherwise(device):
    inputs = CASES["lens_with_bias"]().to(device)
    for given, meant in [(None, Hesitation(tuple(range(6)))), (firing((0, 2, 4)), firing((0, 2, 4)))]:
        inputs.rows = [Row(0, trigger=meant), Row(1, trigger=meant)]
        signals = kernels.hesitation(inputs.main, inputs.lens, given)
        torch.testing.assert_close(signals, defined(inputs)[:, 2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mixed_methods_bf16", "equal_logits", "vocabulary_17"])
def test_scratch_is_written_before_it_is_read_and_never_overrun(device, monkeypatch, name):
    inputs, fenced, empty = CASES[name]().to(device), [], torch.empty
    rules, expected = Rules(inputs.rows, device), defined(inputs)
    record = torch.zeros_like(expected)

    def poisoned(shape, **options):
        # As any dtype, bytes of 0x7F are larger than every key, logit and state.
        memory = empty(math.prod(shape) + 128, **options)
        memory.view(torch.uint8).fill_(0x7F)
        fenced.extend([memory[:64], memory[-64:]])
        return memory[64:-64].view(shape)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", poisoned)
        launch = kernels.bind_step(inputs.main, inputs.others, rules, inputs.lens, None, record)
    launch()
    torch.testing.assert_close(record, expected, atol=1e-4, rtol=0)
    assert fenced
    assert all((fence.view(torch.uint8) == 0x7F).all() for fence in fenced)


@pytest.mark.parametrize("row", [Row(10**6), Row(0, ((10**6, 1.0),)), Row(0, trigger=firing((0, 1, 10**6)))])
def test_the_kernels_refuse_rows_out_of_bounds_when_no_host_check_runs(device, monkeypatch, row):
    inputs = CASES["lens_with_bias"]().to(device)
    rules, record = Rules(inputs.rows, device), torch.zeros(1, 7, device=device)
    launch = kernels.bind_step(inputs.main, inputs.others, rules, inputs.lens, None, record)
    launch()
    rules.load([row])
    monkeypatch.setattr(
        "contrafuse.triton_kernels.fused_step.binding.check_reach", lambda *_: None
    )  # a replay
    launch()
    assert Decision.read(record)[0].invalid


def test_the_documented_loop_runs(device):
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) <= 20
    torch.manual_seed(0)
    names = {}
    exec(example, names)
    main, noised, decision = names["main"][0], names["noised"][0], names["decision"]
    plausible = main >= main.max() + math.log(0.1)
    assert names["token"].item() == torch.where(plausible, 2 * main - noised, -math.inf).argmax()
    assert decision.plain_token == main.argmax()
    assert decision.signal > 0


def test_imports_stay_light():
    script = """
import sys
import contrafuse.rules.checks
from contrafuse import triton_kernels as kernels
assert not any(name.startswith("contrafuse.triton_kernels.fused_step") for name in sys.modules)
assert "triton.language" not in sys.modules
assert all(callable(getattr(kernels, name)) for name in 2 * kernels.__all__)
assert "transformers" not in sys.modules
"""
    child = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@needs_cuda
@pytest.mark.parametrize("name", ["mixed_methods_bf16", "gemma_vocabulary"])
def test_a_graph_follows_new_logits_and_rows_without_a_race(name):
    inputs = CASES[name]().to("cuda")
    rules, record = Rules(inputs.rows, "cuda"), torch.empty(len(inputs.rows), 7, device="cuda")
    launch = kernels.bind_step(inputs.main, inputs.others, rules, inputs.lens, None, record)
    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    for _ in range(20):
        inputs.main.copy_(inputs.main.roll(77, 1))
        inputs.rows = [*inputs.rows[1:], inputs.rows[0]]
        rules.load(inputs.rows)
        replays = []
        for _ in range(500):
            graph.replay()
            replays.append(record.clone())
        assert (torch.stack(replays) == record).all()
        torch.testing.assert_close(record, defined(inputs), atol=1e-4, rtol=0)


@needs_cuda
def test_the_plain_calls_can_be_captured():
    main, others = (tensor.cuda() for tensor in logits(1040))
    lens = Lens(lens_for(1040).states.cuda(), lens_for(1040).head.cuda())

    def calls():
        record = kernels.step(main, others, [Row(0, ((1, 1.0),), beta=0.1)])
        return record, kernels.contrast(main, others, pick=True), kernels.hesitation(main, lens)

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = calls()
    main.neg_()
    graph.replay()
    torch.testing.assert_close(captured, calls(), atol=0, rtol=0)
    assert Decision.read(captured[0])[0].plain_token == main[0].argmax()

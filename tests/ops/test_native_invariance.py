"""The native invariant ops give a token the same bits in any pass and on any number of threads."""

import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from decoder_cases import AttendProblem, BareTensors, Pass

from contrafuse.ops import native
from contrafuse.ops.contract import LONGEST_DRAFT, Packing


@pytest.fixture(params=native.instruction_sets())
def ordinary(request):
    return native.backend(request.param)


@pytest.fixture(params=native.DTYPES, ids=str)
def tensors(request):
    return BareTensors(request.param, "cpu")


@pytest.fixture
def threads(monkeypatch):
    """Every launch gets another number of threads, and so other slabs and tasks."""
    draw = random.Random(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: draw.choice([1, 1, 1, 2, 5]))


def pieces(tokens, sizes):
    """Cuts the tokens into slices of these sizes, and one more for the rest."""
    edges = [edge for edge in accumulate(sizes, initial=0) if edge < tokens]
    return [slice(*pair) for pair in pairwise([*edges, tokens])]


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def attended(problem, backend, passes):
    """The output, keys and values after these groups of the problem's tokens have attended in turn."""
    packing, (keys, values) = problem.packing, (pool.clone() for pool in problem.attention[:2])
    attention, out = problem.attention._replace(keys=keys, values=values), problem.out.clone()
    for chosen in passes:
        places = (x[chosen] for x in (packing.rows, packing.indices, packing.cos, packing.sin))
        qkv, mixed = problem.qkv[chosen].clone(), out[chosen].clone()
        arguments = qkv, Packing(packing.table, *places, []), attention
        edits = problem.edits._replace(gains=problem.edits.gains[chosen])
        if edits.gains.any():
            backend.attend_edited(*arguments, edits, mixed)()
        else:
            backend.attend(*arguments, mixed)()
        out[chosen] = mixed
    return out, keys, values


# The first has every size of a last group and several blocks. The second is split by depth unless it is cut.
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(420, 77, 230), (200, 2309, 21), (50, 64, 48)])
@pytest.mark.parametrize("int8", [False, True])
def test_projections_ignore_the_cut(ordinary, tensors, threads, tokens, inputs, outputs, int8):
    backend, norm = ordinary.invariant, tensors.norm(inputs)
    gate, up = (tensors.linear(outputs, inputs, bias, int8) for bias in (True, False))
    stream, residual = tensors.noise(tokens, inputs), tensors.noise(tokens, outputs)
    x = tensors.of(stream)

    def run(sizes):
        wide = tensors.unset(tokens, 2 * outputs, dtype=torch.float32)
        gated, added = tensors.unset(tokens, outputs), residual.clone()
        for piece in pieces(tokens, sizes):
            backend.norm_project(stream[piece], norm, [gate, up], wide[piece])()
            backend.norm_gate(stream[piece], norm, gate, up, gated[piece])()
            backend.project_add(x[piece], gate, added[piece])()
        return wide, gated, added

    whole = run([])
    assert all(out.isfinite().all() for out in whole)
    for sizes in (range(1, 29), [tokens - 1], [33, 70]):
        assert all(map(same_bits, run(sizes), whole)), sizes


@pytest.mark.parametrize(
    "case",
    [
        Pass(((0, 150), (70, 9)), heads=9, kv_heads=3, head_dim=64),
        Pass(((60, 75), (3, 20)), heads=1, kv_heads=1, head_dim=22, norms=True),
        Pass(((100, 40), (0, 5)), heads=7, kv_heads=1, head_dim=16, saturated=True),
        Pass(((250, 150), (270, 9)), heads=9, kv_heads=3, shared=200, edits=((140, 0.5, 0), (1, 0.2, 0.5))),
    ],
    ids=["grouped", "odd-head", "saturated", "edited"],
)
def test_attention_ignores_the_cut_and_the_other_branches(ordinary, tensors, threads, case):
    problem = AttendProblem(case, tensors)
    problem.draw()
    tokens, first, run = problem.real, case.spans[0][1], partial(attended, problem, ordinary.invariant)
    whole = run([slice(None)])
    assert whole[0].isfinite().all()
    last_tokens = [first - 1, tokens - 1]
    for passes in [
        pieces(tokens, range(1, 20)),
        pieces(tokens, [1] * 12 + [50, 1, 1, 1]),
        [[t for t in range(tokens) if t not in last_tokens], last_tokens],
    ]:
        assert all(map(same_bits, run(passes), whole)), passes


@pytest.mark.parametrize("edits", [(), ((8, 0.5, 0.2), (0, 0, 0))], ids=["plain", "edited"])
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 64), (7, 22)])
def test_ordinary_attention_gives_drafts_the_bits_of_single_steps(
    ordinary, tensors, threads, heads, head_dim, edits
):
    """Both spans cross the end of a piece, and the prefix that they share ends inside one."""
    longest = 1 + LONGEST_DRAFT
    spans = ((188, longest), (254, ordinary.invariant_tokens - longest))
    problem = AttendProblem(Pass(spans, heads, 1, head_dim, shared=150, edits=edits), tensors)
    problem.draw()
    together = attended(problem, ordinary, [slice(None)])
    assert together[0].isfinite().all()
    alone = attended(problem, ordinary, [[token] for token in range(problem.real)])
    assert all(map(same_bits, alone, together))


def test_the_ordinary_head_gives_a_row_the_same_bits_among_up_to_13(ordinary, tensors, threads):
    """So a prompt's first logits do not depend on which branches end in the same pass."""
    states, norm, head = tensors.noise(13, 200), tensors.norm(200), tensors.linear(301, 200, bias=False)

    def logits(rows):
        out = torch.empty(len(rows), 301)
        ordinary.norm_project(rows, norm, [head], out)()
        return out

    alone = torch.cat([logits(row) for row in states.split(1)])
    for count in range(2, 14):
        assert same_bits(logits(states[-count:]), alone[-count:]), count

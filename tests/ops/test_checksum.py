"""The checksum on every implementation, against its formula in Python's integers."""

import itertools
import logging
from functools import partial
from importlib import import_module

import pytest
import torch

from contrafuse.ops import torch_checksum
from contrafuse.ops.checksum import checksum_for, proven, region_of, triton_checksum

CPU = torch.device("cpu")
KEYS = torch_checksum.keys_on(CPU).tolist()


@pytest.fixture
def checksum(request, backend, place):
    """Takes tensors and returns a list."""
    op = {"torch": torch_checksum.checksum, "triton": triton_checksum}.get(backend.name)
    if backend.name == "native":
        isa = request.node.callspec.params["backend"]
        op = partial(import_module("contrafuse.ops.native").checksum, instruction_set=isa)
    return lambda *tensors: op([region_of(x) for x in tensors]).tolist()


def noise(size, device=CPU):
    return torch.randint(256, (size,), generator=torch.Generator().manual_seed(size)).to(device, torch.uint8)


def by_the_formula(tensor):
    data, checksum = bytes(tensor.tolist()), 0
    for number, at in enumerate(range(0, len(data), 4096), 1):
        words = memoryview(data[at : at + 4096].ljust(4096, b"\0")).cast("i")
        x = (number * 0x9E3779B97F4A7C15 + sum(w * k for w, k in zip(words, KEYS, strict=True))) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        checksum += x ^ x >> 31
    return (checksum + 2**63) % 2**64 - 2**63


def test_the_keys_are_odd_and_distinct():
    assert len(set(KEYS)) == 1024 and all(key % 2 for key in KEYS)


def test_any_size_and_alignment(checksum, place):
    tensors = [noise(size, place) for size in (1, 3, 4, 70, 4095, 4096, 4097, 5 * 4096, 19 * 4096 + 6)]
    tensors += [noise(8192 + skip, place)[skip:] for skip in (1, 2, 4, 16)]
    tensors += [torch.full((5000,), byte, dtype=torch.uint8, device=place) for byte in (0, 128, 255)]
    assert checksum(*tensors) == [by_the_formula(x) for x in tensors]


@pytest.mark.parametrize("threads", [1, 5])
def test_regions_of_several_tasks(checksum, backend, place, threads, monkeypatch):
    if backend.name == "triton" and place == CPU:
        pytest.skip("the interpreter is slow, and its tasks are small enough for the test above")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensors = [noise(size, place) for size in (2**21 + 30_001, 9, 2**20)]
    assert checksum(*tensors) == [by_the_formula(x) for x in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_regular_changes_to_regular_tensors_never_cancel(dtype):
    """A plain sum misses every swap here, and a sum with keys that count up misses those of the identity."""
    eye = torch.eye(64, dtype=dtype)
    variants = [eye, -eye, 2 * eye, eye.flip(0), 0 * eye, -(0 * eye), 1 + 0 * eye, -1 + 0 * eye]
    for i, j in itertools.combinations(range(64), 2):
        swapped, negated = eye.clone(), eye.clone()
        swapped[[i, j]], negated[[i, j]] = eye[[j, i]], -eye[[i, j]]
        variants += [swapped, negated]
    assert len(set(checksum_for(CPU)([region_of(x) for x in variants]).tolist())) == len(variants)


def test_a_region_runs_from_the_first_element_to_the_last():
    x = torch.zeros(6, 10, dtype=torch.int16)
    for view, offset, size in [
        (x, 0, 120),
        (x.T, 0, 120),
        (x[1:3, 2:5], 24, 26),
        (x[0].expand(9, 10), 0, 20),
    ]:
        assert region_of(view)[1:] == (x.data_ptr() + offset, size)


def test_a_region_never_leaves_its_storage():
    x = torch.zeros(100)
    tail = x[50:]
    x.untyped_storage().resize_(40)
    assert region_of(x).size == 40 and region_of(tail) is None
    x.untyped_storage().resize_(0)
    assert region_of(x) is None and region_of(tail) is None
    for without_memory in (torch.zeros(0, 3).T, torch.zeros(5, device="meta")[2:], torch.eye(3).to_sparse()):
        assert region_of(without_memory) is None


def test_native_refuses_other_devices_and_bad_operands():
    native, _cpu = import_module("contrafuse.ops.native"), import_module("contrafuse._cpu")
    region = region_of(noise(8))
    with pytest.raises(ValueError, match="a region is on meta"):
        native.checksum([region._replace(storage=torch.empty(8, device="meta").untyped_storage())])
    keys, out = torch_checksum.keys_on(CPU).numpy(), torch.zeros(1, dtype=torch.int64).numpy()
    for operands in [
        ([(0, 8)], keys, out),
        ([(region.address, -1)], keys, out),
        ([region[1:]] * 2, keys, out),
        ([region[1:]], keys[1:], out),
        ([region[1:]], keys, out.astype("i")),
    ]:
        with pytest.raises(ValueError, match="break the op's contract"):
            _cpu.bind("checksum", "portable", torch.get_num_threads, operands)


def test_the_triton_checksum_proves_itself(device, caplog):
    pytest.importorskip("triton")
    assert proven(triton_checksum, device) is triton_checksum and not caplog.records


def raising(regions):
    raise OSError("no compiler\nand more")


def without_tails(regions):
    return torch_checksum.checksum([region._replace(size=region.size // 4 * 4) for region in regions])


@pytest.mark.parametrize(("faulty", "reason"), [(raising, "OSError: no compiler"), (without_tails, "wrong")])
def test_a_faulty_checksum_gives_way_to_the_definition(device, caplog, faulty, reason):
    with caplog.at_level(logging.WARNING, "contrafuse"):
        assert proven(faulty, device) is torch_checksum.checksum
    [message] = caplog.messages
    assert reason in message and "\n" not in message

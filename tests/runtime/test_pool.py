"""Seeded random traffic on the slot pool, against a model of what each slot holds."""

import random

import pytest

from contrafuse.runtime.pool import SlotPool


def claim(pool, keys, more=0):
    slots = pool.match(keys[:-1])
    known = len(slots)
    pool.retain(slots)
    slots += pool.allocate(len(keys) + more - known)
    pool.index(keys, slots, known, len(keys))
    return slots, known


@pytest.mark.parametrize("seed", range(30))
def test_no_leak_no_shared_write_and_no_false_match(seed):
    rng, pool = random.Random(seed), SlotPool(24)
    contents, live, reused = {}, [], 0
    for _ in range(400):
        keys = [rng.choice([1, 1, 2, b"clean", b"noised"]) for _ in range(rng.randint(1, 7))]
        more = rng.randint(0, 3)
        if pool.in_use + len(keys) + more <= pool.budget and rng.random() < 0.6:
            slots, known = claim(pool, keys, more)
            assert known < len(keys) and len(set(slots)) == len(slots) == len(keys) + more
            assert [contents[slot] for slot in slots[:known]] == [keys[: at + 1] for at in range(known)]
            assert not set(slots[known:]) & {0, *(slot for held in live for slot in held)}
            contents |= {slot: [*keys, *[None] * more][: at + 1] for at, slot in enumerate(slots)}
            live.append(slots)
            reused += known
        elif live:
            pool.release(live.pop(rng.randrange(len(live))))
        assert pool.in_use == len({slot for held in live for slot in held})
    for slots in live:
        pool.release(slots)
    assert (pool.in_use, pool.capacity) == (0, 24) and reused


def test_the_least_recently_used_prefix_goes_first():
    pool = SlotPool(6)
    for keys in ("abc", "xyz", "abc", "12"):
        pool.release(claim(pool, keys)[0])
    assert [len(pool.match(keys)) for keys in ("abc?", "xyz?", "12?")] == [3, 1, 2]


def test_the_budget_is_passed_only_when_nothing_is_idle():
    pool = SlotPool(6)
    pool.release(claim(pool, "abcd")[0])
    assert len(set(pool.allocate(9))) == 9 and pool.idle == 0


def test_a_second_copy_of_a_prefix_is_not_indexed():
    pool = SlotPool(9)
    first, second = pool.allocate(3), pool.allocate(4)
    pool.index("abc", first, 0, 3)
    pool.index("abcd", second, 0, 2)
    pool.index("abcd", second, 2, 4)
    pool.release(second)
    assert (pool.match("abcd"), pool.idle) == (first, 0)

"""Seeded random traffic on the slot pool, against a model of what each slot holds."""

import random

import pytest

from contrafuse.workers.pool import SlotPool


@pytest.mark.parametrize("seed", range(30))
def test_no_leak_no_shared_write_and_no_false_match(seed):
    rng, pool = random.Random(seed), SlotPool()
    pool.grow(24)
    contents, live, reused = {}, [], 0
    for _ in range(400):
        keys = [rng.choice([1, 1, 2, b"clean", b"noised"]) for _ in range(rng.randint(1, 7))]
        room = rng.randint(0, 3)
        if pool.held + len(keys) + room <= pool.capacity and rng.random() < 0.6:
            slots, known = pool.claim(keys, room)
            assert known < len(keys) and len(set(slots)) == len(slots) == len(keys) + room
            assert [contents[slot] for slot in slots[:known]] == [keys[: at + 1] for at in range(known)]
            assert not set(slots[known:]) & {0, *(slot for held in live for slot in held)}
            contents |= {slot: [*keys, *[None] * room][: at + 1] for at, slot in enumerate(slots)}
            live.append(slots)
            reused += known
        elif live:
            pool.release(live.pop(rng.randrange(len(live))))
        if rng.random() < 0.02:
            pool.clear() if rng.random() < 0.5 else pool.grow(pool.capacity + 3)
        assert pool.held == len({slot for held in live for slot in held})
    for slots in live:
        pool.release(slots)
    pool.clear()
    assert (pool.held, pool.idle, pool.match([1, 1])) == (0, 0, [])
    assert reused


def test_the_least_recently_used_prefix_goes_first():
    pool = SlotPool()
    pool.grow(6)
    for keys in ("abc", "xyz", "abc", "12"):
        pool.release(pool.claim(keys, 0)[0])
    assert [len(pool.match(keys)) for keys in ("abc?", "xyz?", "12?")] == [3, 1, 2]

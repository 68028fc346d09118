import random

import numpy as np
import pytest
import torch

from safetrain_recipes.data import DataError, Loader


def noisy(sample, rng):
    return sample + rng.random()


def make(count=22, batch_size=4, **options):
    options = {"shuffle": True, "transform": noisy, "collate": list} | options
    return Loader(range(count), batch_size, **options)


def ranks(count, world_size, *, even, **options):
    loaders = [make(count, 2, **options) for _ in range(world_size)]
    for rank, loader in enumerate(loaders):
        loader.set_rank(rank, world_size, even=even)
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders]
    return [list(loader) for loader in loaders]


def test_an_epoch_has_each_sample_once_and_depends_on_seed_and_epoch():
    first, later = make(), make()
    later.set_epoch(1)
    assert sorted(int(value) for batch in first for value in batch) == list(range(22))
    assert list(first) == list(make())
    assert list(later) != list(first) != list(make(seed=-1))
    assert list(make(seed=1)) != list(later)


def test_samples_are_stacked_by_default():
    images, labels = next(iter(Loader([(torch.ones(2), 7)] * 3, 2, shuffle=False)))
    assert images.shape == (2, 2)
    assert labels.tolist() == [7, 7]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_workers_change_neither_the_batches_nor_the_position():
    loader = make(workers=2)
    batches = iter(loader)
    first = next(batches)
    assert loader.state_dict()["position"] == 1
    assert [first, *batches] == list(make())


@pytest.mark.parametrize("done", [0, 2, 6])
def test_resuming_goes_on_without_loading_what_is_done(done):
    original = make()
    original.set_epoch(3)
    batches = iter(original)
    head = [next(batches) for _ in range(done)]
    state, tail = original.state_dict(), list(batches)
    assert {type(value) for value in state.values()} == {int}

    loaded = []
    resumed = make(transform=lambda sample, rng: loaded.append(sample) or noisy(sample, rng))
    resumed.set_epoch(3)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert list(resumed) == tail
    assert len(loaded) == sum(map(len, tail))
    assert list(resumed) == head + tail


def test_a_loaded_position_holds_for_its_own_epoch_only():
    loader = make()
    state = loader.state_dict() | {"position": 4}
    for epoch, left in ((0, 2), (1, 6)):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == left


def test_resuming_with_another_batch_size_finds_the_place_and_says_so(caplog):
    before, after = make(batch_size=4), make(batch_size=2)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert list(after) == list(make(batch_size=2))[2:]
    assert "not exact" in caplog.text


def test_global_random_state_is_left_alone():
    def state():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    before = state()
    list(make())
    assert state() == before


@pytest.mark.parametrize("count", [1, 2, 5, 6, 7, 8, 9, 17])
def test_ranks_joined_equal_one_process_and_cover_each_sample_once(count):
    parts = ranks(count, 3, even=False)
    joined = [[value for part in parts if i < len(part) for value in part[i]] for i in range(len(parts[0]))]
    assert joined == list(make(count, 6))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [1, 2, 5, 6, 7, 9, 17])
def test_even_ranks_all_take_every_step(count, drop_last):
    parts = ranks(count, 3, even=True, drop_last=drop_last)
    for expected, *shares in zip(make(count, 6, drop_last=drop_last), *parts, strict=True):
        joined = [value for share in shares for value in share]
        assert all(shares)
        assert joined == (expected if len(expected) >= 3 else (expected * 3)[:3])


@pytest.mark.parametrize(("count", "sizes"), [(3, [3]), (9, [4, 4])])
def test_drop_last_never_drops_the_only_batch(count, sizes):
    assert [len(batch) for batch in make(count, drop_last=True)] == sizes


@pytest.mark.parametrize(
    ("options", "message"), [({"count": 0}, "empty"), ({"batch_size": 0}, "batch_size"), ({"workers": -1}, "workers")]
)
def test_bad_options(options, message):
    with pytest.raises(DataError, match=message):
        make(**options)

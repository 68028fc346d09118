"""A run lets go of its loaders as it ends.

If it is the garbage collector that finds a loader's iterator, the queues close before the workers are told to stop, and
torch waits five seconds for each of them.
"""

import gc
import multiprocessing
import weakref

import pytest
from torch.utils.data import DataLoader

from tests.trainer.test_sample_indices import BATCH, Numbered, Regressor, trainer_for


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Failing(Regressor):
    def training_step(self, batch):
        raise ConnectionError


@pytest.mark.parametrize("kind", [Regressor, Failing])
def test_workers_stop_with_a_run_that_ends_in_mid_epoch(kind):
    others = set(multiprocessing.active_children())
    try:
        trainer_for(kind, max_steps=2).fit(DataLoader(Numbered(), BATCH, num_workers=1))
    except ConnectionError:  # Its traceback holds the run.
        assert set(multiprocessing.active_children()) <= others
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("data", [Numbered(), Numbered(7), Numbered(7, value=-1.0)], ids=["sound", "NaN", "log of -1"])
def test_nothing_holds_the_loaders_after_a_run(data, tmp_path):
    """Persistent workers last as long as their loader."""
    loaders = [DataLoader(data, BATCH), DataLoader(data, BATCH)]
    references = list(map(weakref.ref, loaders))
    trainer = trainer_for(output_dir=tmp_path, rollback=True, best="min:loss")
    trainer.fit(*loaders)
    del loaders
    assert [reference() for reference in references] == [None, None]

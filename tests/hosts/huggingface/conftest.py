import pytest
from torch.utils.data import SequentialSampler

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps one device and precision for the whole process."""
    from .programs import forget_accelerates_state

    yield
    forget_accelerates_state()


@pytest.fixture(autouse=True)
def data_in_order(monkeypatch):
    """transformers 4 has no setting for it."""
    from .programs import IS_VERSION_4

    if IS_VERSION_4:
        monkeypatch.setattr(
            transformers.Trainer, "_get_train_sampler", lambda self, *_: SequentialSampler(self.train_dataset)
        )

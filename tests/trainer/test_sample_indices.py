"""An incident says where its samples are in the data set, and never names a wrong one."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

import safetrain
from safetrain.incidents.incident import add_samples, from_record
from safetrain.trainer.data.indices import IndexedLoader
from safetrain_recipes.data import ImageFolder, Loader
from tests.launching import launch

SIZE, BATCH = 48, 4


class Numbered(Dataset):
    """Each sample carries its index. It has as many features as a batch has samples."""

    def __init__(self, *bad, value=math.nan, size=SIZE):
        self.features = torch.rand(size, BATCH, generator=torch.Generator().manual_seed(0)) + 1
        self.features[list(bad), 1] = value

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], index


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return model(batch[0].log()).square().mean()


def trainer_for(kind=Regressor, **options):
    model = nn.Linear(BATCH, 1)
    defaults = {"precision": "fp32", "device": "cpu", "seed": 0, "progress": False}
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    return kind(model, torch.optim.SGD(model.parameters(), lr=0.01), **defaults | options)


def records_of(trainer):
    return [record for incident in trainer.incidents for record in incident.samples or ()]


def records_after(loader, val_loader=None, kind=Regressor, **options):
    trainer = trainer_for(kind, **options)
    trainer.fit(loader, val_loader)
    return records_of(trainer)


def at_fault(records):
    assert all(record["exact"] for record in records)
    return sorted(index for record in records for index in record["indices"])


class Refilled:
    """A batch sampler that fills one list again and again."""

    def __iter__(self):
        batch = []
        for index in np.random.default_rng(0).permutation(SIZE):
            batch.append(index)
            if len(batch) == BATCH:
                yield batch
                batch.clear()


def peeked_at(loader):
    next(iter(loader))
    return loader


LOADERS = {
    "shuffled": lambda data: DataLoader(data, BATCH, shuffle=True),
    "workers": lambda data: DataLoader(data, BATCH, shuffle=True, num_workers=2, prefetch_factor=3),
    "persistent": lambda data: DataLoader(data, BATCH, shuffle=True, num_workers=1, persistent_workers=True),
    "peeked": lambda data: peeked_at(DataLoader(data, BATCH, shuffle=True, num_workers=1, persistent_workers=True)),
    "weighted": lambda data: DataLoader(data, 5, sampler=WeightedRandomSampler([1] * SIZE, SIZE, replacement=False)),
    "refilled": lambda data: DataLoader(data, batch_sampler=Refilled()),
    "tensors": lambda data: DataLoader(data, batch_sampler=torch.randperm(SIZE).split(BATCH)),
    "recipes": lambda data: Loader(data, BATCH, shuffle=True, workers=1),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_bad_sample_is_named_once_however_it_is_drawn(name):
    assert set(at_fault(records_after(LOADERS[name](Numbered(7, 30, 41)), max_epochs=2))) == {7, 30, 41}


@pytest.mark.parametrize("name", LOADERS)
def test_the_order_and_the_random_numbers_are_those_of_the_plain_loader(name):
    def two_epochs(batches_of):
        torch.manual_seed(0)
        loader = LOADERS[name](Numbered())
        order = [batch[1].tolist() for _ in range(2) for batch in batches_of(loader)]
        return order, torch.rand(1)

    def checked(loader):
        for indexed in IndexedLoader(loader):
            assert indexed.indices == indexed.batch[1].tolist()
            yield indexed.batch

    assert two_epochs(checked) == two_epochs(iter)


def test_the_message_and_the_log_have_the_index_and_a_resume_keeps_it(tmp_path, caplog):
    loader = DataLoader(Numbered(*range(5, SIZE, 8)), BATCH, shuffle=True)
    first = trainer_for(output_dir=tmp_path, max_steps=5)
    first.fit(loader)
    before = at_fault(records_of(first))
    assert f"At fault: index {records_of(first)[0]['indices'][0]} of train_loader.dataset." in caplog.text
    resumed = trainer_for(output_dir=tmp_path, max_steps=SIZE // BATCH)
    resumed.fit(loader, resume=True)
    assert 0 < len(before) < 6 and at_fault(records_of(resumed)) == list(range(5, SIZE, 8))
    (line,) = (tmp_path / "incidents.jsonl").read_text().splitlines()
    assert json.loads(line)["samples"] == records_of(resumed)


def test_a_subset_is_looked_through():
    inner = Subset(Numbered(30), torch.arange(SIZE).flip(0))
    (record,) = records_after(DataLoader(Subset(inner, range(10, 30)), BATCH, shuffle=True))
    assert (record["indices"], record["dataset"]) == ([30], "train_loader.dataset.dataset.dataset")


def test_with_accumulation_every_micro_batch_is_searched():
    records = records_after(DataLoader(Numbered(5, 9, 46), BATCH), accumulate=3)
    assert at_fault(records) == [5, 9, 46]


def time_first(samples):
    features, indices = default_collate(samples)
    return features.T.contiguous(), indices


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: default_collate(samples[::-1]),
        lambda samples: default_collate(samples[1:]),
        lambda samples: default_collate(samples[2:] + samples[2:]),
        time_first,
    ],
    ids=["sorts", "filters", "joins", "time first"],
)
def test_after_another_collate_function_the_whole_batch_is_named(collate):
    (record,) = records_after(DataLoader(Numbered(10), BATCH, collate_fn=collate))
    assert (record["indices"], record["exact"]) == ([8, 9, 10, 11], False)


@pytest.mark.parametrize("in_place", [False, True])
def test_rows_that_the_training_step_moved_are_not_trusted(in_place):
    class Flipping(Regressor):
        def training_step(self, batch):
            batch[0] = batch[0].copy_(batch[0].flip(0)) if in_place else batch[0].flip(0)
            super().training_step(batch)

    (record,) = records_after(DataLoader(Numbered(10), BATCH), kind=Flipping)
    assert (record["indices"], record["exact"]) == ([8, 9, 10, 11], False)


def test_a_data_set_that_makes_its_own_batches_gives_the_whole_batch():
    data = Numbered(10)
    loader = DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), BATCH, drop_last=False))
    (record,) = records_after(loader)
    assert 10 in record["indices"] and len(record["indices"]) == BATCH and not record["exact"]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Numbered(10)[index] for index in range(SIZE))


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stream(), BATCH),
        lambda: Backwards(Numbered(10), BATCH),
        lambda: DataLoader(Numbered(10), BATCH, num_workers=2, in_order=False),
    ],
)
def test_a_loader_whose_order_is_not_known_gives_no_index(make):
    trainer = trainer_for()
    trainer.fit(make())
    assert [(incident.kind, incident.samples) for incident in trainer.incidents] == [("bad_input", None)]


def test_a_fault_of_an_op_leads_to_each_sample_that_causes_it():
    records = records_after(DataLoader(Numbered(10, 33, value=-1.0), BATCH))
    assert [record["step"] for record in records] == [2, 8]
    assert at_fault(records) == [10, 33]
    assert at_fault(records_after(DataLoader(Numbered(10, 33, value=-1.0), BATCH), accumulate=3)) == [10, 33]
    validated = records_after(DataLoader(Numbered(), BATCH), DataLoader(Numbered(10, 33, value=-1.0), BATCH))
    assert at_fault(validated) == [10, 33]


def test_a_spike_names_its_batch():
    class Squares(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return (model(batch[0]) - 3 * torch.randn(BATCH, 1)).square().mean()

    records = records_after(DataLoader(Numbered(602, value=1e4, size=640), BATCH), kind=Squares, rollback=True)
    assert [(record["indices"], record["exact"]) for record in records] == [([600, 601, 602, 603], False)]


def test_validation_names_its_own_samples():
    records = records_after(DataLoader(Numbered(), BATCH), DataLoader(Numbered(3, 22, 40), BATCH, shuffle=True))
    assert at_fault(records) == [3, 22, 40]
    assert {record["dataset"] for record in records} == {"val_loader.dataset"}


def test_validation_may_run_in_inference_mode():
    class Inferring(Regressor):
        @torch.inference_mode()
        def evaluate(self, loader):
            return {"batches": len(list(loader))}

    summary = trainer_for(Inferring).fit(DataLoader(Numbered(), BATCH), DataLoader(Numbered(), BATCH))
    assert summary["metrics"] == {"batches": SIZE // BATCH}


def test_the_recipes_name_the_file(tmp_path, caplog):
    for number in range(20):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("L", (2, 2), 200).save(tmp_path / f"{number % 2}/{number}.png")
    train = ImageFolder(root=tmp_path).images(2, 1).train
    Image.new("L", (2, 2), 0).save(black := train.file_of(11))

    def reciprocal(sample, rng):
        return 1 / (sample[0].flatten() + 1), sample[1]

    (record,) = records_after(Loader(train, BATCH, shuffle=True, transform=reciprocal))
    assert (record["indices"], record["files"]) == ([11], [black])
    assert repr(black) in caplog.text


def test_the_list_is_bounded_and_an_old_record_loads():
    incident = from_record({"kind": "bad_input", "step": 0})
    assert incident.samples is None
    for step in range(500):
        record = {"step": None, "rank": None, "dataset": "data", "indices": [step], "files": None, "exact": True}
        add_samples(incident, [record], step)
    assert len(incident.samples) == 100 and len(str(incident).splitlines()) == 6


@pytest.mark.gpu
def test_on_a_gpu():
    loaders = DataLoader(Numbered(7, 30), BATCH, shuffle=True), DataLoader(Numbered(3), BATCH)
    assert at_fault(records_after(*loaders, device="cuda", precision="fp16")) == [3, 7, 30]


@pytest.mark.slow
def test_on_two_ranks():
    code, output = launch("-m", __name__)
    assert code == 0, output


class OwnLoader(DataLoader):
    """It cannot be built anew with another sampler, so the ranks deal out its batches."""


def two_ranks():
    for make in (LOADERS["shuffled"], LOADERS["recipes"], lambda data: OwnLoader(data, BATCH, shuffle=True)):
        assert at_fault(records_after(make(Numbered(7, 30, 41)), accumulate=2)) == [7, 30, 41]
    # Rank 0 takes the batch with index 2, and rank 1 those with 5 and 46.
    records = records_after(DataLoader(Numbered(2, 46), BATCH), DataLoader(Numbered(5), BATCH))
    assert [(record["indices"], record["rank"]) for record in records] == [([2], 0), ([46], 1), ([5], 1)]
    records = records_after(DataLoader(Numbered(5, 16, value=-1.0), BATCH))
    assert [(record["indices"], record["rank"]) for record in records] == [([5], 1), ([16], 0)]


if __name__ == "__main__":
    two_ranks()

import pytest
import torch
from torch import nn

from safetrain.diagnosis import op_table
from tests.diagnosis.advice_cases import train, zero_row

TABLES = {name: table for name, table in vars(op_table).items() if name.isupper() and isinstance(table, (set, dict))}


def all_ops():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten":
            name, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def test_every_table_names_ops_that_exist_in_the_one_spelling():
    listed = {name for title, table in TABLES.items() if not title.startswith("_") for name in table}
    assert listed - set(map(op_table.name_of, all_ops())) == set()


def test_no_op_that_leaves_memory_unwritten_counts_as_elementwise():
    unwritten = [op for op in all_ops() if op_table.name_of(op) in op_table.UNINITIALISED]
    assert unwritten
    assert not any(map(op_table.is_elementwise, unwritten))


@pytest.mark.parametrize("kernel", ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"])
def test_each_librarys_kernel_has_the_name_of_its_op(kernel):
    assert op_table.name_of(getattr(torch.ops.aten, kernel).default) == "batch_norm"


@pytest.mark.parametrize(
    "rearrange",
    [lambda x: torch.cat([x, x]), lambda x: x.flip(0), lambda x: x.roll(1), lambda x: x.masked_select(x > -1)],
    ids=["cat", "flip", "roll", "masked_select"],
)
def test_a_lost_eps_is_found_behind_any_rearrangement(rearrange):
    def loss_fn(model, batch):
        return rearrange(zero_row(model(batch)).abs() + 1e-12).log().mean()

    incidents = train(nn.Linear(8, 8), loss_fn, torch.device("cpu"), precision="fp16")
    assert "The eps of 1e-12 that should keep it from 0 is itself 0 in fp16" in incidents[0].detail


def test_a_pole_of_a_special_function_is_no_overflow():
    def loss_fn(model, batch):
        return torch.special.xlog1py(2.0 + batch.abs(), zero_row(model(batch)).abs() - 1).mean()

    (incident,) = train(nn.Linear(8, 8), loss_fn, torch.device("cpu"))
    assert (incident.kind, incident.op) == ("invalid_operation", "xlog1py")

"""Lightning on two ranks."""

import functools

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from tests.helpers import is_finite
from tests.launching import CAN_SHARD, free_port, launch, needs_sharding

from .models import Overflowing, batches, fit

pytestmark = pytest.mark.slow

DDP = [
    "ddp_is_stock_bit_for_bit",
    "ddp_skips_on_both_ranks",
    "ddp_mends_a_layer_and_a_loss_and_resumes",
    "ddp_mends_an_error_that_both_ranks_meet",
    "a_gan_is_stock_and_skips_on_both_ranks",
    "a_bare_guard_is_refused",
]
FSDP = [
    "fsdp_is_stock_bit_for_bit_and_skips",
    "fsdp_mends_and_resumes",
    "divided_masters_resume",
    "tensor_parallelism_is_refused",
]


@pytest.fixture(scope="module")
def output_on(tmp_path_factory):
    @functools.cache
    def output(device):
        folder, scenarios = tmp_path_factory.mktemp("ranks"), DDP + FSDP if device == "cpu" and CAN_SHARD else DDP
        return launch("-m", "tests.hosts.lightning.ranks", folder, device, *scenarios, cuda=device == "cuda")[1]

    return output


@pytest.mark.parametrize("scenario", DDP + [pytest.param(each, marks=needs_sharding) for each in FSDP])
def test_on_the_cpu(output_on, scenario):
    assert output_on("cpu").count(f"passed {scenario}") == 2, output_on("cpu")


@pytest.mark.parametrize("scenario", DDP)
def test_on_two_devices(output_on, simulator, scenario):
    assert output_on("cuda").count(f"passed {scenario}") == 2, output_on("cuda")


def test_spawned_ranks_tell_the_first_process_what_happened(tmp_path, monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    # Some kernels refuse what torch's default way of sharing tensors asks of them.
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    settings = {"strategy": DDPStrategy(start_method="spawn"), "devices": 2, "protect": {"precision": "fp16"}}
    ours = fit(tmp_path, Overflowing(), batches(3, bad=[1]), **settings)
    assert (ours.protection.skipped, ours.protection.promoted, is_finite(ours.module)) == (1, ["net.2"], True)
    assert [incident.action for incident in ours.protection.incidents] == ["promoted", "skipped"]

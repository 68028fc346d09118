"""The simulated device keeps CUDA's rules. Other tests' verdicts rest on these."""

import copy
import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.usefixtures("simulator")


def test_backward_runs_under_cudas_autocast_and_agrees_with_the_cpu():
    on_host, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3)), torch.randn(4, 1, 4, 4)
    model = copy.deepcopy(copy.deepcopy(on_host).to("cuda:1"))
    on_host(x).log_softmax(1).mean().backward()
    with torch.autocast("cuda"):
        logits = model(x.to("cuda:1"))
        loss = logits.log_softmax(1).mean()
    loss.backward()
    assert (logits.dtype, loss.dtype, loss.device) == (torch.float16, torch.float32, torch.device("cuda:1"))
    torch.testing.assert_close(model[0].weight.grad.cpu(), on_host[0].weight.grad, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_operands_must_share_a_device(other):
    x = torch.ones(2, device="cuda")
    assert (x * torch.tensor(2.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, device=other)


def test_each_device_has_its_own_generator():
    before = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    drawn = torch.rand(4, device="cuda:1")
    after = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    assert list(map(torch.equal, before, after)) == [True, True, False]
    torch.cuda.set_rng_state(before[2], 1)
    assert torch.rand(4, device="cuda:1").equal(drawn)


def test_costs_are_counted(simulator):
    x, pinned = torch.ones(2, 2, device="cuda"), torch.ones(2).pin_memory()
    with simulator.counting() as cost:
        x.t().exp().sum().item(), x.tolist()
        pinned.cuda(), pinned.cuda(non_blocking=True), torch.ones(2).cuda(non_blocking=True)
    assert (cost.launches, cost.reads) == (["exp", "sum"], ["_local_scalar_dense", "copy_"])
    assert (len(cost.blocking_uploads), len(cost.uploads), len(cost.unpinned_uploads)) == (1, 2, 1)


def test_a_list_op_is_one_launch_only_for_alike_tensors(simulator):
    x = torch.ones(2, 2, device="cuda")
    for tensors, launches in [([x, x.t()], 1), ([x, x.half()], 2), ([x, x[:, 0]], 2)]:
        with simulator.counting() as cost:
            torch._foreach_mul(tensors, 2)
        assert len(cost.launches) == launches


def test_memory_is_counted_limited_and_freed(simulator):
    gc.collect()
    simulator.limit_memory(1000)
    held = torch.empty(200, device="cuda")
    assert held.cpu().isnan().all() and torch.cuda.mem_get_info()[0] == 200
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()
    assert held.to("cuda:1").is_cuda
    del held
    assert torch.cuda.mem_get_info()[0] == 1000


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: F.binary_cross_entropy(x * torch.nan, x),
        lambda x: (x * torch.nan).multinomial(1),
        lambda x: F.embedding(x.long() * 9, x),
        lambda x: x[x.long() * 9],
        lambda x: F.cross_entropy(x, x[0].long() * 9),
    ],
)
def test_an_assert_is_sticky_until_it_is_undone(simulator, fault):
    x = torch.ones(2, 2, device="cuda")
    for call in (fault, torch.exp):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            call(x)
    simulator.asserted = False
    assert x.sum() == 4


def test_a_wrong_shape_is_an_ordinary_error(simulator):
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="dimensions"):
        x.gather(0, x[0].long())
    assert not simulator.asserted


def test_a_reset_undoes_kernels_and_capability(simulator):
    x = torch.zeros((), device="cuda")
    simulator.register_kernel("exp", lambda x: x + 5)
    simulator.capability = (7, 5)
    assert x.exp() == 5 and torch.cuda.get_device_capability() == (7, 5)
    simulator.reset()
    assert x.exp() == 1 and torch.cuda.is_bf16_supported(including_emulation=False)


@pytest.mark.slow
@pytest.mark.parametrize(("hiding", "count"), [({}, "2"), ({"CUDA_VISIBLE_DEVICES": ""}, "0")])
def test_a_subprocess_has_the_devices_unless_they_are_hidden(tmp_path, hiding, count):
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | hiding, text=True).strip() == count


def test_data_parallel_spreads_a_batch_over_both_devices():
    model, x, seen = nn.Linear(4, 2).cuda(), torch.randn(6, 4), set()
    (expected,) = torch.autograd.grad(model(x.cuda()).square().sum(), model.weight)
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.device.index))
    nn.DataParallel(model)(x).square().sum().backward()
    assert seen == {0, 1}
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
        lambda: nn.GRU(3, 4),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_the_stand_in_for_cudnn_agrees_with_the_cpu(build, packed):
    model, x, results = build(), torch.randn(5, 2, 3), []
    for device in ("cpu", "cuda"):
        inputs = nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if packed else x
        output, hidden = model.to(device)(inputs.to(device))
        loss = (output.data if packed else output).square().sum() + hidden[-1].sum()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.slow
def test_a_model_compiles_without_inductor():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).cuda(), torch.randn(2, 4, device="cuda")
    results = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        with torch.autocast("cuda"):
            results.append(torch.autograd.grad(run(x).sum(), model[0].weight))
    torch.testing.assert_close(*results)

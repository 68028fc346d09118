"""What we rely on in torch's private APIs. The spare dispatch key is tested in precision/test_cpu_path.py."""

import copy
import sys

import pytest
import torch
from torch import nn

from safetrain import torch_private
from safetrain.state.collectives import before_collectives
from tests.helpers import Ops


def test_a_dispatch_mode_sees_backward_and_ops_have_names():
    with Ops() as ops:
        torch.ones(2, requires_grad=True).relu().sum().backward()
    assert {"relu", "threshold_backward"} <= set(ops.names)


def test_written_arguments():
    x, out = torch.ones(1), torch.ones(1)
    assert torch_private.written_arguments(torch.ops.aten.add.Tensor, (x, x), {}) == []
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor, (out, x), {})[0] is out
    assert torch_private.written_arguments(torch.ops.aten.add.out, (x, x), {"out": out})[0] is out


def test_a_running_node_has_the_number_that_it_got_in_forward():
    seen = []
    root = torch.ones((), requires_grad=True).sqrt()
    number = torch_private.newest_node_number()
    root.grad_fn.register_hook(lambda *_: seen.append(torch_private.running_node()))
    root.backward()
    assert seen == [(number, "SqrtBackward0")]
    assert torch_private.running_node() is None


def test_versions_count_writes_but_not_batch_norms():
    norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    before = torch_private.versions([x, norm.running_mean])
    norm(x.add_(1))
    assert torch_private.versions([x, norm.running_mean]) == [before[0] + 1, before[1]]


def test_module_internals():
    class Probe(nn.Module):
        def forward(self):
            frame = sys._getframe(1)
            return frame.f_code, frame.f_locals["self"]

    module = Probe()
    table = torch_private.own_buffers(module)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(table) == ["cache"] and not torch_private.is_persistent(module, "cache")
    assert module() == (torch_private.module_call_code(), module)
    assert torch_private.compiled_original(torch.compile(module)) is module
    assert torch_private.compiled_original(module) is None


def test_a_whole_call_can_be_intercepted_and_a_copy_is_not():
    module = nn.Identity()
    module.register_forward_hook(lambda _, __, output: output + 1)
    with torch_private.calls_through(module, lambda call, args, kwargs: 10 * call(*args, **kwargs)):
        assert (module(1), copy.deepcopy(module)(1)) == (20, 2)
    assert module(1) == 2


def test_tensor_internals():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    assert torch_private.sparse_values(sparse).tolist() == [1, 2]
    assert torch_private.is_view(torch.ones(2)[0]) and not torch_private.is_view(torch.ones(2))
    assert torch_private.is_symbolic_zero(torch._efficientzerotensor(2))
    assert isinstance(torch_private.cpu_has_hardware_for(torch.float16), bool)


def test_foreach_norms_keep_nan_and_widen(device):
    tensors = [torch.tensor(values, device=device).half() for values in ([1.0, torch.nan], [6e4, 6e4])]
    assert torch_private.foreach_norm(tensors, torch.inf)[0].isnan()
    assert torch_private.foreach_norm(tensors, 2, torch.float32)[1].isfinite()


@pytest.mark.filterwarnings("error")
def test_a_scheduler_believes_that_a_marked_optimizer_has_stepped():
    fresh, marked = (torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in range(2))
    torch_private.mark_as_stepped(marked)
    torch.optim.lr_scheduler.StepLR(marked, 1).step()
    with pytest.warns(UserWarning, match="Detected call"):
        torch.optim.lr_scheduler.StepLR(fresh, 1).step()


def running_function():
    frame = sys._getframe()
    while not torch_private.is_function_call(frame.f_code):
        frame = frame.f_back
    return torch_private.function_call_in(frame)


@pytest.fixture(params=["as installed", "without a frame for apply"])
def either_torch(request, monkeypatch):
    if request.param != "as installed":
        monkeypatch.setattr(torch_private.frames, "_forward_call_code", lambda: None)


def test_the_stack_shows_which_autograd_function_runs_and_what_it_was_given(either_torch):
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return seen.append(running_function()) or x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return seen.append(running_function()) or gradient

    seen = []
    Noting.apply(torch.tensor(2.0, requires_grad=True)).backward(torch.tensor(3.0))
    assert [(kind, arguments[0].item()) for kind, arguments in seen] == [(Noting, 2.0), (Noting, 3.0)]


def test_the_stack_shows_functions_that_are_decorated_inherited_or_given_no_context(either_torch):
    class Decorated(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, *inputs):
            return seen.append(running_function()) or inputs[0].clone()

    class Inheriting(Decorated):
        pass

    class WithoutContext(Decorated):
        @staticmethod
        def forward(x):
            return seen.append(running_function()) or x.clone()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    seen, x, kinds = [], torch.tensor(2.0), [Decorated, Inheriting, WithoutContext]
    for kind in kinds:
        kind.apply(x)
    assert [(kind.__name__, given) for kind, given in seen] == [(kind.__name__, (x,)) for kind in kinds]
    assert not torch_private.is_function_call(torch.nn.Linear.forward.__code__)


def test_a_compiled_function_is_compiled_again_after_a_collective_hook():
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    function = torch.compile(lambda x: x.sin() + 1, backend=backend)
    function(torch.ones(2))
    with before_collectives(print):
        function(torch.ones(2))
    function(torch.ones(2))
    assert len(runs) == 2

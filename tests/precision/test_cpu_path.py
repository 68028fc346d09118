import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import torch_private
from safetrain.precision import cpu_path

METHODS = "exp log log1p rsqrt reciprocal acos sum prod norm square trace mean var std sqrt sigmoid tanh abs"
# Each takes a half matrix, an fp32 matrix and a half image.
CALLS = {
    "linear": lambda h, f, i: F.linear(f, f, f.sum(0)),
    "matmul": lambda h, f, i: f @ h,
    "einsum": lambda h, f, i: torch.einsum("ab,bc->ac", f, f),
    "conv2d": lambda h, f, i: F.conv2d(i.float(), i.float()),
    "prelu": lambda h, f, i: F.prelu(f, f.sum(0)),
    "multi_dot": lambda h, f, i: torch.linalg.multi_dot([f, f, h]),
    "power operator": lambda h, f, i: h**2,
    "reverse power": lambda h, f, i: 2**h,
    "reverse division": lambda h, f, i: 1 / h,
    "sum to half": lambda h, f, i: h.sum(dtype=h.dtype),
    "sum over dim": lambda h, f, i: h.sum(0),
    "sum of integers": lambda h, f, i: h.long().sum(),
    "softmax": lambda h, f, i: h.softmax(-1),
    "softmax to half": lambda h, f, i: h.softmax(-1, dtype=h.dtype),
    "log_softmax": lambda h, f, i: F.log_softmax(h, -1),
    "softmin": lambda h, f, i: F.softmin(h, -1),
    "cumsum": lambda h, f, i: h.cumsum(0),
    "logsumexp": lambda h, f, i: h.logsumexp(0),
    "softplus": lambda h, f, i: F.softplus(h),
    "normalize": lambda h, f, i: F.normalize(h),
    "layer_norm": lambda h, f, i: F.layer_norm(h, (4,)),
    "group_norm": lambda h, f, i: F.group_norm(i, 2),
    "rms_norm": lambda h, f, i: F.rms_norm(h, (4,)),
    "cosine_similarity": lambda h, f, i: F.cosine_similarity(h, h),
    "interpolate": lambda h, f, i: F.interpolate(i, scale_factor=2),
    "bilinear": lambda h, f, i: F.interpolate(i, scale_factor=2, mode="bilinear"),
    "reflection_pad": lambda h, f, i: F.pad(i, (1, 1, 1, 1), mode="reflect"),
    "avg_pool3d": lambda h, f, i: F.avg_pool3d(i, 2),
    "mse_loss": lambda h, f, i: F.mse_loss(h, h),
    "cross_entropy": lambda h, f, i: F.cross_entropy(h, h.argmax(1)),
    "addcmul": lambda h, f, i: torch.addcmul(h, f, h),
    "dot": lambda h, f, i: torch.dot(h.flatten(), f.flatten()),
    "cat": lambda h, f, i: torch.cat([h, f]),
    "double": lambda h, f, i: f.double() @ f.double(),
} | {name: lambda h, f, i, name=name: getattr(h, name)() for name in METHODS.split()}


def operands(dtype, device):
    return [
        torch.ones(4, 4, dtype=dtype, device=device),
        torch.ones(4, 4, device=device),
        torch.ones(2, 2, 4, 4, dtype=dtype, device=device),
    ]


@contextlib.contextmanager
def cuda_policy(dtype):
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with torch.backends.cudnn.flags(enabled=False), FakeTensorMode():  # cuDNN would ask for a driver.
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_ops_get_the_dtypes_that_cuda_gives_them(precision, dtype):
    with cuda_policy(dtype):
        on_cuda = {name: call(*operands(dtype, "cuda")).dtype for name, call in CALLS.items()}
    with torch.autocast("cpu", dtype=dtype):
        assert torch.ones(2, dtype=dtype).exp().dtype != on_cuda["exp"]
    with safetrain.autocast(precision, "cpu"):
        assert {name: call(*operands(dtype, "cpu")).dtype for name, call in CALLS.items()} == on_cuda


def test_every_op_with_a_cuda_policy_is_listed():
    lists = [cpu_path.LOWER, cpu_path.FP32, cpu_path.FP32_UNLESS_DTYPE_GIVEN, cpu_path.WIDEST, "binary_cross_entropy"]
    lists.append(cpu_path.CONVOLUTIONS)
    with_policy = {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    }
    never_on_a_cpu = ("cudnn", "_thnn_fused", "flash_attention", "miopen", "name")
    unlisted = with_policy - set(" ".join([*lists, cpu_path.RECURRENT]).split())
    assert [name for name in unlisted if not any(part in name.lower() for part in never_on_a_cpu)] == []


def test_every_op_that_only_the_cpu_casts_is_listed():
    on_cpu, on_cuda = (
        {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    listed = [cpu_path.KEPT, cpu_path.WIDENED_ONLY_HERE, cpu_path.LOWER, cpu_path.FP32, "cross_entropy_loss"]
    listed.append(cpu_path.CONVOLUTIONS)
    promoting = "cat stack index_copy index_copy.dimname"
    inside_other_ops = """_addmm_activation _native_multi_head_attention mkldnn_rnn_layer grid_sampler_2d
        grid_sampler_3d _grid_sampler_2d_cpu_fallback multilabel_margin_loss_forward"""
    known = " ".join([*listed, promoting, inside_other_ops, "fake_quantize_per_tensor_affine"]).split()
    assert {name for name in on_cpu - on_cuda - set(known) if "::" not in name} == set()


ONLY_FP32_ON_CUDA = {
    "fft_rfft": lambda x: torch.fft.rfft(x),
    "stft": lambda x: torch.stft(x[0], 4, window=x.new_ones(4), return_complex=True),
    "linalg_inv": lambda x: torch.linalg.inv(x),
    "linalg_svdvals": lambda x: torch.linalg.svdvals(x),
    "quantile": lambda x: x.quantile(0.5),
}


@pytest.mark.parametrize("name", ONLY_FP32_ON_CUDA)
def test_what_cuda_refuses_in_half_precision_warns_at_the_users_line_and_the_advice_works(device, name):
    call, x = ONLY_FP32_ON_CUDA[name], torch.eye(3, device=device, dtype=torch.bfloat16)
    with safetrain.autocast("bf16", device):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            expected = call(x.float())
        if device.type == "cuda":
            with pytest.raises(RuntimeError):
                call(x)
        else:
            with pytest.warns(UserWarning, match=f"{name} got half-precision") as caught:
                assert torch.equal(call(x), expected)
            assert (caught[0].filename, caught[0].lineno) == (__file__, call.__code__.co_firstlineno)


@pytest.mark.filterwarnings("error")
def test_an_fp32_window_is_enough_for_stft(device):
    signal, window = torch.ones(8, device=device, dtype=torch.bfloat16), torch.ones(4, device=device)
    with safetrain.autocast("bf16", device):
        assert torch.stft(signal, 4, window=window, return_complex=True).dtype == torch.complex64


def test_binary_cross_entropy_is_refused_as_on_cuda():
    with safetrain.autocast("fp16", "cpu"), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(torch.rand(3), torch.rand(3))


def test_products_overflow_and_round_as_fp16_does():
    with safetrain.autocast("fp16", "cpu"):
        assert (torch.full((1, 2), 200.0) @ torch.full((2, 1), 200.0)).isinf().all()
        assert (torch.tensor([[1 + 2.0**-12]]) @ torch.ones(1, 1)).item() == 1


def test_gradients_overflow_and_underflow_as_fp16_does():
    for factor, expected in [(300.0, torch.inf), (1e-11, 0.0)]:
        weight = torch.ones(1, 1, requires_grad=True)
        with safetrain.autocast("fp16", "cpu"):
            output = torch.full((1, 1), 300.0) @ weight
        (output.float() * factor).backward()
        assert weight.grad.item() == expected


class ProductDtypes(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def on_op(self, op, args, kwargs):
        if torch_private.op_name(op) in ("mm", "addmm", "bmm", "convolution", "convolution_backward"):
            self.seen.add(args[0].dtype)
        return op(*args, **kwargs)


@pytest.mark.skipif(torch_private.cpu_has_hardware_for(torch.float16), reason="this CPU multiplies in fp16")
def test_products_run_in_fp32_through_double_backward_and_match_stock_autocast():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1))
    images = torch.randn(8, 1, 4, 4, requires_grad=True)

    def penalty_gradient(context):
        with ProductDtypes() as products:
            with context:
                (slope,) = torch.autograd.grad(net(images).sum(), images, create_graph=True)
            (gradient,) = torch.autograd.grad(slope.square().sum(), net[0].weight)
        return gradient, products.seen

    stock, stock_dtypes = penalty_gradient(torch.autocast("cpu", dtype=torch.float16))
    ours, our_dtypes = penalty_gradient(safetrain.autocast("fp16", "cpu"))
    assert (stock_dtypes, our_dtypes) == ({torch.float16}, {torch.float32})
    torch.testing.assert_close(ours, stock, rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("precision", "computed_in"), [("fp16", torch.float32), ("bf16", torch.bfloat16)])
def test_convolutions_use_the_hardware_only_for_bf16(layer, precision, computed_in, monkeypatch):
    monkeypatch.setattr(torch_private, "cpu_has_hardware_for", lambda dtype: True)
    with ProductDtypes() as products:
        with safetrain.autocast(precision, "cpu"):
            output = layer(2, 2, 3)(torch.randn(1, 2, 4, 4))
        output.sum().backward()
    assert (products.seen, output.element_size()) == ({computed_in}, 2)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_train_in_half_precision(layer):
    net = layer(4, 4)
    with safetrain.autocast("fp16", "cpu"):
        output, _ = net(torch.randn(3, 2, 4))
    output.sum().backward()
    assert output.dtype == torch.float16
    assert net.weight_hh_l0.grad.abs().sum() > 0


def test_a_block_with_autocast_off_stays_in_fp32():
    with safetrain.autocast("fp16", "cpu"), torch.autocast("cpu", enabled=False):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_in_the_same_dtypes(reentrant):
    net = nn.Sequential(nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 1))
    x = torch.randn(3, 4, requires_grad=True)
    gradients = []
    for run in (net, lambda x: checkpoint(net, x, use_reentrant=reentrant)):
        net.zero_grad()
        with cpu_path.enabled():
            with torch.autocast("cpu", dtype=torch.float16):
                loss = run(x).sum()
            loss.backward()
        gradients.append(net[0].weight.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_the_path_compiles_to_the_same_results(backend):
    torch.compiler.reset()
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3))
    images, labels = torch.randn(8, 1, 4, 4), torch.arange(8) % 3

    def forward(images):
        logits = net(images)
        return logits, F.cross_entropy(logits, labels)

    results = []
    for function in (forward, torch.compile(forward, backend=backend, fullgraph=True)):
        with safetrain.autocast("fp16", "cpu"):
            logits, loss = function(images)
        results.append((logits, loss, torch.autograd.grad(loss, net[0].weight)))
    torch.testing.assert_close(*results, rtol=1e-2, atol=2e-3)


def test_stock_autocast_is_unchanged_afterwards():
    with safetrain.autocast("fp16", "cpu"):
        pass
    with torch.autocast("cpu", dtype=torch.float16):
        assert torch.ones(2).half().exp().dtype == torch.float16


def test_auto_is_fp32_on_a_cpu_and_a_typo_gets_the_nearest_name():
    with safetrain.autocast("auto", "cpu"):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    with pytest.raises(ValueError, match="Did you mean 'fp16'"), safetrain.autocast("fp61", "cpu"):
        pass

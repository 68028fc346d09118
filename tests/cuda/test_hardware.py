"""What safetrain chooses and says on each kind of device."""

import pytest
import torch
from torch import nn

import safetrain
from safetrain.compare import meters
from safetrain.precision import autocasting

TURING, AMPERE = (7, 5), (8, 0)


def guard_with(precision):
    model = nn.Linear(2, 2).cuda()
    return safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision=precision)


@pytest.mark.parametrize(("capability", "expected"), [(TURING, "fp16"), (AMPERE, "bf16")])
def test_auto_never_picks_an_emulated_bf16(simulator, caplog, capability, expected):
    simulator.capability = capability
    assert torch.cuda.is_bf16_supported()
    assert guard_with("auto").precision == expected and not caplog.records


def test_emulated_bf16_is_said_once(simulator, caplog):
    autocasting._say_that_bf16_is_emulated.cache_clear()
    guard_with("bf16")
    assert not caplog.records
    simulator.capability = TURING
    assert [guard_with("bf16").precision for _ in range(2)] == ["bf16", "bf16"]
    assert len(caplog.records) == 1 and "bf16 is emulated" in caplog.text


@pytest.mark.parametrize(
    ("capability", "said", "not_said"),
    [(TURING, "bf16 is emulated", "on for"), (AMPERE, "on for convolutions, on for RNNs", "emulated")],
)
def test_a_comparison_states_tf32_and_emulation_where_they_apply(simulator, capability, said, not_said):
    simulator.capability, batch = capability, torch.ones(4, 8, device="cuda")
    comparison = safetrain.compare_precisions(nn.Linear(8, 1).cuda(), lambda m, x: m(x).mean(), batch, seconds=0.01)
    text = " ".join(str(comparison).split())
    assert said in text and not_said not in text
    assert comparison.results["fp32"].peak_bytes > 0


def test_the_advised_way_to_turn_tf32_off_shows_in_the_meters(simulator, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert "on for" not in meters.describe_tf32(torch.device("cuda"))


def test_the_meters_call_mps_as_its_api_wants(monkeypatch):
    """Only the last step, into Metal, is replaced."""
    mps, events = torch.device("mps"), []
    monkeypatch.setattr(torch._C, "_mps_deviceSynchronize", lambda: events.append("wait"), raising=False)
    with pytest.raises(TypeError):
        torch.mps.synchronize(mps)
    meters.seconds_for(lambda: events.append("run"), mps)
    assert events == ["wait", "run", "wait"]
    assert meters.peak_bytes(lambda: torch.ones(100), mps) == 400
    assert (meters.describe_hardware(mps), meters.describe_tf32(mps)) == ("mps", "not used on this device")

"""`anygemm.torch`, against PyTorch in float64 on the dequantised weight."""

import copy
import pickle
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import anygemm as ag
from anygemm.core.errors import ArgumentError
from anygemm.torch import Linear, product, swap_linears
from benchmarks.torch_linear import pays_from
from tests.gguf_file.files import finish

DEVICE = "sim:minimal"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def quantised(k=64, n=24, format="Q8_0", device=DEVICE):
    return Linear.from_linear(nn.Linear(k, n), format, device=device)


def values(layer):
    return torch.from_numpy(layer.matrix.dequantize().copy()).double()


def assert_near(got, want, bound=1e-3):
    assert got.shape == want.shape
    assert (got.double() - want).norm() <= bound * want.norm()


@pytest.mark.parametrize(
    ("device", "format"), [("vulkan", "Q8_0"), ("webgpu", "F16"), ("sim:minimal", "Q4_K")]
)
def test_results_and_gradients(device, format, monkeypatch):
    monkeypatch.setattr(product, "_DECODED_BYTES", 16 * 256 * 4)  # so the last piece is ragged
    layer, x = quantised(256, 40, format, device), torch.randn(2, 2, 256, requires_grad=True)
    y, gradient = layer(x.transpose(0, 1)), torch.randn(2, 2, 40) * 1e-12
    monkeypatch.setattr(ag.Weight, "raw", None)  # the host never sees the weight
    y.backward(gradient)
    monkeypatch.undo()
    assert_near(y, x.transpose(0, 1).double() @ values(layer).T + layer.bias)
    assert_near(x.grad.transpose(0, 1), gradient.double() @ values(layer), 1e-5)
    assert_near(layer.bias.grad, gradient.double().sum((0, 1)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(dtype):
    layer = Linear.from_linear(nn.Linear(64, 24).to(dtype), "Q8_0", device=DEVICE)
    x = torch.randn(5, 64, dtype=dtype, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == dtype
    assert_near(y, x.double() @ values(layer).T + layer.bias, 5e-3)
    assert_near(x.grad, values(layer).sum(0).expand(5, 64), 5e-3)


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 0, 64)])
def test_vectors_and_empty_batches_and_results_changed_in_place(shape):
    layer, x = Linear(quantised().matrix), torch.randn(shape, requires_grad=True)
    y = layer(x).relu_()
    y.sum().backward()
    assert_near(y, (x.double() @ values(layer).T).relu())
    assert_near(x.grad, (y > 0).double() @ values(layer))


def test_second_derivatives():
    layer, x = quantised(), torch.randn(5, 64, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x).square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert_near(second, torch.ones(5, 64).double() @ values(layer).T @ values(layer))


def test_an_adapter_learns_below_a_frozen_layer():
    frozen, adapter, x = quantised().requires_grad_(False), nn.Linear(4, 64), torch.randn(5, 4)
    optimiser, losses = torch.optim.SGD(adapter.parameters(), 4.0), []
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(frozen(adapter(x)).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4


def test_from_a_gguf_file(tmp_path):
    raw, bias = quantised().matrix.raw(), np.arange(24, dtype=np.float32)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    for name in ("q.weight", "k.weight"):
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("q.bias", bias)
    finish(writer)
    with ag.open_gguf(tmp_path / "a.gguf") as file:
        q, k = (Linear.from_gguf(file, name, device=DEVICE) for name in ("q.weight", "k.weight"))
    x = torch.randn(5, 64)
    assert k.bias is None and not q.bias.requires_grad
    assert_near(q(x), x.double() @ values(q).T + torch.from_numpy(bias))


def test_saving_and_copying(monkeypatch):
    monkeypatch.setenv("ANYGEMM_DEVICE", DEVICE)
    layer, other, x = nn.Sequential(quantised()), nn.Sequential(quantised()), torch.randn(5, 64)
    other.load_state_dict(layer.state_dict())
    for twin in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(twin(x), layer(x))
    with pytest.raises(RuntimeError, match=r"Missing.*0\.weight_Q4_0"):
        nn.Sequential(quantised(format="Q4_0")).load_state_dict(layer.state_dict())


def test_a_swapped_transformer_agrees():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 32), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        want = model(x, src_key_padding_mask=padding.flip(1))[1]
        names = swap_linears(model, "F32", skip="*.1.linear2", device=DEVICE)
        assert_near(model(x, src_key_padding_mask=padding)[1], want, 1e-5)
    assert names == ["layers.0.linear1", "layers.0.linear2", "layers.1.linear1"]


def test_a_swap_is_whole_or_nothing_and_keeps_layers_shared():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, shared, nn.Linear(5, 5))
    with pytest.raises(ArgumentError, match=r"'2' cannot be swapped.*blocks of 32"):
        swap_linears(model, "Q8_0", device=DEVICE)
    assert model[0] is shared
    assert swap_linears(model, "Q8_0", skip=["2"], device=DEVICE) == ["0", "1"]
    assert isinstance(model[0], Linear) and model[0] is model[1] and model[0].bias is shared.bias


def hooked():
    layer = nn.Linear(32, 2)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(torch.ones(2, 63)), "last axis must be 64"),
        (lambda layer: layer(torch.ones(2, 64, dtype=torch.int32)), "floats"),
        (lambda layer: layer(torch.ones(2, 64, device="meta")), "on the CPU"),
        (lambda layer: layer(np.ones((2, 64))), "torch tensor"),
        (lambda layer: nn.functional.linear(torch.ones(64), layer.weight), "Call the layer"),
        (lambda layer: Linear(layer.matrix, torch.ones(3)), r"\(24,\)"),
        (lambda layer: Linear(layer.matrix, precision="f64"), "no precision"),
        (lambda layer: Linear.from_linear(layer, "Q8_0"), "plain linear"),
        (lambda _: Linear(nn.Linear(2, 2)), "from_linear"),
        (lambda _: Linear.from_linear(hooked(), "Q8_0"), "hooks"),
        (lambda _: Linear.from_linear(nn.Linear(32, 2, device="meta"), "Q8_0"), "on the CPU"),
        (lambda _: Linear.from_gguf("a.gguf", "q.weight"), "open_gguf"),
        (lambda _: swap_linears(nn.Linear(2, 2), "F16"), "from_linear"),
        (lambda _: swap_linears(nn.Sequential(hooked()), "F16", skip="head"), "matches no"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(quantised())


def test_torch_is_optional():
    script = (
        "import sys, anygemm; assert 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None; import anygemm.torch"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "MissingExtraError" in errors and "pip install 'anygemm[torch]'" in errors


def test_the_benchmark_reports_where_wins_become_steady():
    assert pays_from({1: 1.2, 8: 0.9, 64: 2.0, 512: 3.0}) == "pays from 64 tokens"
    assert pays_from({1: 1.2, 8: 0.9}) == "does not pay at 8 tokens"


def test_save_pretrained_warns_and_a_plain_state_dict_does_not():
    class Pretrained(nn.Sequential):
        def save_pretrained(self):
            return self.state_dict()

    model = Pretrained(nn.Sequential(nn.Linear(32, 8)))
    swap_linears(model[0], "Q8_0", device=DEVICE)
    with pytest.warns(UserWarning, match="`from_pretrained` cannot read"):
        saved = model.save_pretrained()
    assert saved.keys() == model.state_dict().keys()

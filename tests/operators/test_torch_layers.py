"""lossd.torch's layers, against float64 and against Liger-Kernel's signatures."""

import copy
import inspect
import types

import pytest
import torch
import torch.nn.functional as F

import lossd
import lossd.torch as lt
from tests import bounds
from tests.calls import noise

CONFIG = types.SimpleNamespace(hidden_size=24, intermediate_size=40, hidden_act="silu")
BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}


def assert_same_function(ours, reference, tensors, bound):
    """Each takes `tensors`, the second in float64, and returns a tuple."""
    found = []
    for function, given in ((ours, tensors), (reference, [each.double() for each in tensors])):
        given = [each.detach().requires_grad_() for each in given]
        outputs = function(*given)
        upstream = [noise(*y.shape, seed=7).to(tensors[0].dtype).to(y) for y in outputs]
        found.append([*outputs, *torch.autograd.grad(outputs, given, upstream)])
    for actual, expected in zip(*found, strict=True):
        bounds.assert_within(actual, expected, bound * (2 if actual.numel() < 512 else 1))


@pytest.mark.parametrize("beta", [False, True])
def test_dyt(tensor_device, dtype, beta):
    module = lt.DyT(24, beta, init_alpha=0.7)
    names = [name for name, _ in module.named_parameters()]
    assert names == ["alpha", "gamma", "beta"][: 2 + beta] and module.alpha.item() == pytest.approx(
        0.7
    )
    tensors = [noise(24, 9, 5).permute(2, 1, 0), module.alpha, noise(24, seed=1), noise(24, seed=2)]

    def ours(x, *parameters):
        return (torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x),)

    def reference(x, alpha, gamma, shift=0):
        return (gamma * torch.tanh(alpha * x) + shift,)

    given = [each.to(tensor_device, dtype) for each in tensors[: 3 + beta]]
    assert_same_function(ours, reference, given, BOUNDS[dtype])


@pytest.mark.parametrize(
    ("kind", "gate"),
    [(lt.SwiGLUMLP, F.silu), (lt.GEGLUMLP, lambda a: F.gelu(a, approximate="tanh"))],
)
def test_the_gated_mlps(tensor_device, kind, gate):
    torch.manual_seed(0)
    module = kind(CONFIG).to(tensor_device)
    wide = copy.deepcopy(module).double()

    def reference(x):
        return (wide.down_proj(gate(wide.gate_proj(x)) * wide.up_proj(x)),)

    x = noise(3, 9, 24).to(tensor_device)
    assert_same_function(lambda x: (module(x),), reference, [x], 1e-5)
    with torch.autocast(tensor_device.type, torch.bfloat16):
        assert module(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("angles", "options"),
    [
        ((5, 16), {}),
        ((1, 5, 16), {}),
        ((2, 5, 16), {"unsqueeze_dim": 2}),
        ((2, 1, 5, 16), {}),
        ((2, 5, 8), {}),
        ((5, 8), {"rotary_dim": 16}),
    ],
    ids=str,
)
def test_rope(tensor_device, dtype, angles, options):
    axis, half = options.get("unsqueeze_dim", 1), options.get("rotary_dim", angles[-1]) // 2
    angle = noise(*angles[:-1], half).tile(angles[-1] // half)
    cos, sin = (each.to(tensor_device, dtype) for each in (angle.cos(), angle.sin()))

    def turned(x):
        c, s = (
            each.double().reshape(-1, 5, angles[-1]).unsqueeze(axis)[..., :half]
            for each in (cos, sin)
        )
        a, b, rest = x.split([half, half, 16 - 2 * half], -1)
        return torch.cat([a * c - b * s, b * c + a * s, rest], -1)

    given = [noise(2, 5, n, 16, seed=n).movedim(2, axis).to(tensor_device, dtype) for n in (4, 2)]
    assert_same_function(
        lambda q, k: lt.rotary_pos_emb(q, k, cos, sin, **options),
        lambda q, k: (turned(q), turned(k)),
        given,
        BOUNDS[dtype],
    )


def test_what_does_not_fit_is_named():
    q = noise(2, 3, 5, 8)
    for work, message in [
        (lambda: lt.DyT(7)(noise(2, 8)), r"gamma has shape \[7\]"),
        (lambda: lt.DyT(8)(noise(2, 8).double()), "must be bfloat16, float16 or float32"),
        (lambda: lt.SwiGLUMLP(types.SimpleNamespace(hidden_act="relu")), "relu"),
        (lambda: lt.rotary_pos_emb(q, q, noise(4, 8), noise(4, 8)), "cos has shape"),
        (
            lambda: lt.rotary_pos_emb(q, q, noise(5, 8), noise(5, 8), rotary_dim=3),
            "rotary_dim is 3",
        ),
        (lambda: lt.rotary_pos_emb(q, q, noise(5, 8).requires_grad_(), noise(5, 8)), "no gradient"),
    ]:
        with pytest.raises(lossd.InvalidArgument, match=message):
            work()


@pytest.mark.parametrize("name", ["DyT", "GEGLUMLP", "SwiGLUMLP", "rotary_pos_emb"])
def test_arguments_are_ligers(name):
    liger = pytest.importorskip("liger_kernel.transformers")
    theirs = getattr(liger, f"Liger{name}" if name[0].isupper() else f"liger_{name}")
    ours, theirs = (
        inspect.signature(each).parameters.values() for each in (getattr(lt, name), theirs)
    )
    listed = [(each.name, each.default) for each in theirs]
    assert [(each.name, each.default) for each in ours][: len(listed)] == listed

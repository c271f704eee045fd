"""How close to float64 a result must be. All bounds are on the relative norm of the error."""

import torch

LOSS_BOUND = 1e-3
GRADIENT_BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 4e-3, torch.float32: 1e-4}
# With precision="fast": where a few tokens have most of a row's gradient, and where none has.
FAST_BOUND = 1e-2
FLAT_BOUND = 5e-2
FAST_LOG_PROB_BOUND = 2e-2  # For each token, and not relative.
DTYPES = list(GRADIENT_BOUNDS)
# A 16-bit tensor with fewer entries cannot average its rounding out, and gets twice the bound.
SMALL_TENSOR = 512
# G may also be off by this much times the largest logit, which float32 holds no better.
LOGIT_FLOOR = 2**-23
# A metric may be a sum that cancels, so it is also allowed this much for each thing counted.
METRIC_FLOOR = 1e-5


def assert_within(actual, expected, bound, what="", floor=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    actual = torch.as_tensor(actual, dtype=torch.float64).detach().to(expected.device)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    error, norm = float((actual - expected).norm()), float(expected.norm())
    assert error <= bound * norm + floor, f"{what}: error {error:.3g} in a norm of {norm:.3g}"


def assert_loss(actual, expected, what="loss"):
    assert_within(actual, expected, LOSS_BOUND, what)


def assert_gradient(actual, expected, dtype, what="gradient"):
    small = dtype != torch.float32 and expected.numel() < SMALL_TENSOR
    assert_within(actual, expected, GRADIENT_BOUNDS[dtype] * (2 if small else 1), what)


def assert_gradients(actual, expected, dtype):
    for name in ("grad_input", "grad_weight", "grad_bias"):
        if getattr(expected, name) is None:
            assert getattr(actual, name) is None, name
        else:
            assert_gradient(getattr(actual, name), getattr(expected, name), dtype, name)


def assert_values(actual, expected):
    """Everything in a result but its gradients."""
    assert_loss(actual.loss, expected.loss)
    assert actual.live_rows == expected.live_rows
    assert actual.totals.keys() == expected.totals.keys()
    for name, (total, count) in expected.totals.items():
        assert_within(actual.totals[name][0], total, LOSS_BOUND, name, METRIC_FLOOR * count)
        assert_within(actual.totals[name][1], count, 1e-6, f"the count of {name}")
    for kind in ("per_row", "per_sequence"):
        assert getattr(actual, kind).keys() == getattr(expected, kind).keys()
        for name, values in getattr(expected, kind).items():
            bound = LOSS_BOUND if values.is_floating_point() else 0
            assert_within(getattr(actual, kind)[name], values, bound, f"{kind}[{name}]")


def assert_fast(actual, expected):
    """What precision="fast" promises where its logits may be rough."""
    assert_loss(actual.loss, expected.loss)
    for name in ("grad_input", "grad_weight"):
        assert_within(getattr(actual, name), getattr(expected, name), FAST_BOUND, name)
    if "log_prob" in expected.per_row:
        worst = (actual.per_row["log_prob"] - expected.per_row["log_prob"]).abs().max()
        assert worst <= FAST_LOG_PROB_BOUND

"""An Engine works on the caller's tensors, stream and memory, and keeps none of them."""

import ctypes
import dataclasses
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack

import lossd
from lossd import _core
from lossd._base.torch_kind import TorchKind
from lossd._served.versions import Versions
from lossd.engine._fused import FusedLoss
from lossd.torch import fused_loss, token_logprobs
from tests import bounds, oracle
from tests.calls import label, noise, random_call
from tests.client.python.torch_calls import assert_grads, keywords, trainable

MAIN = [lossd.JSD(), lossd.CrossEntropy(), lossd.DPO()]
LAYOUTS = {"dense": (0, 0), "padded": (0, 8), "odd stride": (0, 3), "unaligned": (1, 0)}


def among_nans(tensor, offset, padding):
    """The same values in a view, with NaN before, between and after its rows."""
    rows, width = tensor.numel() // tensor.shape[-1], tensor.shape[-1]
    memory = tensor.new_full((64 + offset + (rows + 64) * (width + padding),), torch.nan)
    view = memory[64 + offset :][: rows * (width + padding)].view(*tensor.shape[:-1], -1)
    return view[..., :width].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def laid_out(call, layout):
    call = dict(call)
    for prefix in ("", "teacher_") if "teacher_head" in call else ("",):
        head = call[f"{prefix}head"]
        call[f"{prefix}head"] = dataclasses.replace(head, weight=among_nans(head.weight, *layout))
        call[f"{prefix}hidden"] = among_nans(call[f"{prefix}hidden"], *layout)
    return call


@pytest.mark.parametrize("workspace", [None, "40KiB"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=label)
@pytest.mark.parametrize("objective", MAIN, ids=label)
def test_a_weight_is_read_where_it_lies(
    engine, device, monkeypatch, objective, dtype, layout, workspace
):
    given = random_call(objective, dtype, shape=(4, 9), vocab=1003, width=32, bias=False)
    call, lent = laid_out(trainable(given, device), layout), []
    export = TorchKind.export
    monkeypatch.setattr(TorchKind, "export", lambda self, it: lent.append(it) or export(self, it))
    monkeypatch.setattr(Versions, "current", None)
    (fused_loss(objective, **keywords(call), client=engine(workspace)).loss * 64).backward()
    assert_grads(call, oracle.evaluate(objective, **given, upstream_scale=64))
    weight = call["head"].weight
    assert sum(each.data_ptr() == weight.data_ptr() for each in lent) == 1  # For both passes.


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_so_it_is_with_fast_precision(engine, device, layout):
    given = random_call(MAIN[1], torch.bfloat16, vocab=1003, width=32, bias=False)
    call, expected = laid_out(trainable(given, device), layout), oracle.evaluate(MAIN[1], **given)
    fused_loss(MAIN[1], **keywords(call), precision="fast", client=engine()).loss.backward()
    bounds.assert_within(call["hidden"].grad, expected.grad_input, bounds.FAST_BOUND)
    bounds.assert_within(call["head"].weight.grad, expected.grad_weight, bounds.FAST_BOUND)


@pytest.mark.parametrize("workspace", [None, "40KiB"])
def test_tensors_that_are_moved_between_the_passes(engine, device, workspace):
    given = random_call(MAIN[1], torch.bfloat16, vocab=1003, width=32, bias=False)
    call = laid_out(trainable(given, device), LAYOUTS["unaligned"])
    with torch.autograd.graph.save_on_cpu():
        loss = fused_loss(MAIN[1], **keywords(call), client=engine(workspace)).loss
    loss.backward()
    assert_grads(call, oracle.evaluate(MAIN[1], **given))


def test_a_weight_whose_storage_is_replaced_between_the_passes(engine, device):
    """As FSDP does."""
    given = random_call(MAIN[1], torch.bfloat16, vocab=1003, width=32, bias=False)
    call = trainable(given, device)
    loss = fused_loss(MAIN[1], **keywords(call), client=engine()).loss
    weight = call["head"].weight
    old, weight.data = weight.data, weight.data.clone()
    old.fill_(torch.nan)
    loss.backward()
    assert_grads(call, oracle.evaluate(MAIN[1], **given))


def test_a_dispatch_mode_sees_the_operators(engine, device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(operator.name())
            return operator(*arguments, **keywords or {})

    call = trainable(random_call(MAIN[0]), device)
    with Watch():
        fused_loss(MAIN[0], **keywords(call), client=engine()).loss.backward()
    assert {"lossd::fused_loss", "lossd::fused_loss_backward"} <= set(seen)
    assert_grads(call, oracle.evaluate(MAIN[0], **call))


@pytest.mark.parametrize("workspace", [None, "20KiB"])
def test_a_teacher_from_inference_mode(engine, device, workspace):
    call = trainable(random_call(MAIN[0]), device)
    arguments = keywords(call)
    with torch.inference_mode():
        teacher = {name: arguments[name].clone() for name in ("teacher_hidden", "teacher_weight")}
    loss = fused_loss(MAIN[0], **arguments | teacher, client=engine(workspace)).loss
    with torch.inference_mode():
        teacher["teacher_hidden"].zero_()  # As when a buffer is used again.
    memory = [weakref.ref(teacher.pop(name).untyped_storage()) for name in list(teacher)]
    loss.backward()
    assert not any(each() is not None for each in memory)
    assert_grads(call, oracle.evaluate(MAIN[0], **call))


def test_a_distribution_from_inference_mode_may_be_overwritten(engine, device):
    student, teacher = (noise(3, 11, seed=n).log_softmax(-1).to(device) for n in (0, 1))
    module = lossd.torch.JSD(client=engine())
    (expected,) = torch.autograd.grad(module(student.requires_grad_(), teacher), student)
    with torch.inference_mode():
        teacher = teacher.clone()
    loss = module(student, teacher)
    with torch.inference_mode():
        teacher.zero_()
    assert torch.equal(torch.autograd.grad(loss, student)[0], expected)


def test_a_head_from_put_head_serves_as_a_servers_does():
    given, engine = random_call(MAIN[0], bias=False), lossd.Engine()
    call = trainable(given, "cpu")
    head = engine.put_head("teacher", given["teacher_head"].weight.numpy(), keep=True)
    arguments = keywords(call) | {"teacher_weight": head}
    arguments["labels"] = given["labels"].flip(0).numpy()[::-1]
    fused_loss(MAIN[0], **arguments).loss.backward()
    head.release()
    assert_grads(call, oracle.evaluate(MAIN[0], **given))


def test_threads_add_to_one_accumulator(engine, device):
    given = random_call(MAIN[1])
    call = trainable(given, device)
    call["hidden"].requires_grad_(False)
    together = threading.Barrier(4)

    def add(_):
        loss = fused_loss(MAIN[1], **keywords(call), client=engine()).loss
        together.wait()
        loss.backward()

    head = call["head"]
    with (
        lossd.torch.HeadAccumulator(head.weight, head.bias) as summed,
        ThreadPoolExecutor(4) as pool,
    ):
        for _ in range(20):
            list(pool.map(add, range(4)))
            summed.flush()
    assert_grads(call, oracle.evaluate(MAIN[1], **given, upstream_scale=80))


def test_labels_may_change_after_the_call_and_a_weight_may_not(engine, device):
    call = trainable(random_call(lossd.LogProbs()), device)
    expected = oracle.evaluate(
        lossd.LogProbs(), **call, entropy_weights=torch.ones(4, 7, device=device)
    )
    first, second = (token_logprobs(**keywords(call), client=engine()) for _ in range(2))
    call["labels"].zero_()
    (first.values + first.entropy).sum().backward()
    assert_grads(call, expected)
    call["head"].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.values.sum().backward()


def test_float32_gradients_under_fp16_autocast_need_no_loss_scale(engine, device):
    given = random_call(MAIN[1], torch.float16) | {"denominator": 1e9}
    call = trainable(given | {"hidden": given["hidden"].float()}, device)
    head = call["head"]
    head.weight, head.bias = (
        each.detach().float().requires_grad_() for each in (head.weight, head.bias)
    )
    with torch.autocast(device.type, torch.float16):
        fused_loss(MAIN[1], **keywords(call), client=engine()).loss.backward()
    assert_grads(call, oracle.evaluate(MAIN[1], **given), torch.float16)


@pytest.mark.parametrize("objective", MAIN, ids=label)
def test_nothing_is_held_after_the_backward_pass(engine, device, monkeypatch, objective):
    memory, empty = [], TorchKind.empty

    def watched(self, shape, dtype):
        tensor = empty(self, shape, dtype)
        if dtype == "uint8":
            memory.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(TorchKind, "empty", watched)
    call = trainable(random_call(objective), device)
    gc.disable()
    try:
        out = fused_loss(objective, **keywords(call), client=engine())
        assert sum(each() is not None for each in memory) == 1
        out.loss.backward()
        assert len(memory) == 3 and not any(each() is not None for each in memory)
    finally:
        gc.enable()


def test_threads_share_an_engine(engine, device):
    shared, calls = engine(), [trainable(random_call(MAIN[0], seed=n), device) for n in range(4)]

    def train(call):
        for _ in range(8):
            (fused_loss(MAIN[0], **keywords(call), client=shared).loss / 8).backward()

    threads = [threading.Thread(target=train, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for call in calls:
        assert_grads(call, oracle.evaluate(MAIN[0], **call))


@pytest.mark.parametrize("objective", MAIN, ids=label)
def test_it_runs_on_the_callers_stream(gpu, objective):
    given = random_call(objective, torch.bfloat16, bias=False)
    call, stream = trainable(given, gpu), torch.cuda.Stream()
    call["labels"], real = given["labels"], call["hidden"].detach().clone()  # So nothing waits.
    call["hidden"].detach().fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        call["hidden"].detach().copy_(real)
        fused_loss(objective, **keywords(call), client=lossd.Engine()).loss.backward()
    stream.synchronize()
    assert_grads(call, oracle.evaluate(objective, **given))


@pytest.mark.parametrize("entropy", [False, True])
def test_a_token_level_loss_waits_once_for_its_inputs_and_never_again(gpu, monkeypatch, entropy):
    given = random_call(MAIN[0], torch.bfloat16, shape=(16, 1024), bias=False)
    call = trainable(given | {"denominator": torch.tensor(9.0)}, gpu)

    def step():
        if entropy:
            arguments = keywords({name: call[name] for name in ("hidden", "head", "labels")})
            sum(token_logprobs(**arguments)).sum().backward()
        else:
            out = fused_loss(MAIN[0], **keywords(call), row_weights=call["hidden"][..., 0].abs())
            out.loss.backward()

    for _ in range(2):  # Loading a kernel may wait, and only a second step adds to .grad.
        step()
    asleep, forward = [], FusedLoss.forward

    def behind_a_long_kernel(self, *arguments):
        torch.cuda._sleep(2_000_000_000)
        asleep.append(torch.cuda.current_stream().record_event())
        return forward(self, *arguments)

    monkeypatch.setattr(FusedLoss, "forward", behind_a_long_kernel)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not asleep[0].query()
    assert sum("called a synchronizing" in str(each.message) for each in waits) == 1


def test_a_thread_keeps_its_current_context(gpu):
    driver = ctypes.CDLL("libcuda.so.1")
    arguments = {name: torch.ones(2, 8, device=gpu) for name in ("a", "b", "y")}
    found = []

    def on_a_new_thread():
        exported = {name: to_dlpack(tensor) for name, tensor in arguments.items()}
        _core.run_operator("swiglu_forward", exported, {}, 0)
        driver.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p(1)))
        found.append(context.value)

    thread = threading.Thread(target=on_a_new_thread)
    thread.start()
    thread.join()
    assert found == [None]
    bounds.assert_within(arguments["y"], torch.ones(2, 8).sigmoid(), 1e-5)


def test_a_cuda_graph_cannot_capture_it_unseen(gpu):
    arguments = keywords(trainable(random_call(MAIN[0]), gpu)) | {"labels": None}
    fused_loss(MAIN[0], **arguments)
    with pytest.raises(lossd.Error, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device=gpu)
        fused_loss(MAIN[0], **arguments)

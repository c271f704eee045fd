"""lossd.jax under jit, grad, vmap and rematerialization."""

import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
import numpy as np
import torch

import lossd
import lossd.jax as lj
from tests import bounds, calls, oracle
from tests.across_calls import across
from tests.calls import label, random_call
from tests.client.python.torch_calls import keywords, record_uploads
from tests.trainers import models

pytestmark = pytest.mark.both_routes

jax.config.update("jax_default_matmul_precision", "highest")


def to_jax(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        return jnp.asarray(value.detach().float().numpy(), str(value.dtype).removeprefix("torch."))
    return jnp.asarray(value.numpy())


def to_torch(array):
    return torch.from_numpy(np.asarray(array, np.float64))


def split(call):
    """The student's arrays, the other arrays, and the rest."""
    given = {name: to_jax(value) for name, value in keywords(call).items() if value is not None}
    leaves = {name: given.pop(name) for name in ("hidden", "weight", "bias")}
    arrays = {name: given.pop(name) for name in list(given) if isinstance(given[name], jax.Array)}
    return leaves, arrays, given


def assert_gradients(gradients, expected, dtype):
    wanted = dict(hidden=expected.grad_input, weight=expected.grad_weight, bias=expected.grad_bias)
    for name, gradient in gradients.items():
        assert f"torch.{gradient.dtype}" == str(dtype)
        bounds.assert_gradient(to_torch(gradient), wanted[name], dtype, name)


@pytest.mark.parametrize(
    ("objective", "dtype", "scale"),
    [
        (lossd.JSD(hard_weight=0.3), torch.bfloat16, 0.5),
        (lossd.KL(), torch.float16, 1024.0),
        (lossd.CrossEntropy(z_loss=0.1), torch.float32, -0.3),
        (lossd.DPO(), torch.float32, 1.0),
        (lossd.KTO(), torch.bfloat16, 1.0),
        (lossd.GRPO(), torch.float32, 3.0),
    ],
    ids=label,
)
def test_the_loss_its_details_and_its_gradients_under_jit(client, objective, dtype, scale):
    call = random_call(objective, dtype)
    call["head"].logit_scale, call["head"].softcap = 0.7, 9.0
    expected = oracle.evaluate(objective, **call, upstream_scale=scale)
    leaves, arrays, options = split(call)
    options |= dict(metrics=list(expected.totals), per_row=list(expected.per_row), client=client)
    options["per_sequence"] = list(expected.per_sequence)

    def scaled(leaves, arrays):
        loss, details = lj.fused_loss(objective, **leaves, **arrays, **options)
        return scale * loss, details

    (loss, details), gradients = jax.jit(jax.value_and_grad(scaled, has_aux=True))(leaves, arrays)
    bounds.assert_loss(to_torch(loss) / scale, expected.loss)
    assert_gradients(gradients, expected, dtype)
    for name, (total, count) in expected.totals.items():
        bounds.assert_within(to_torch(details.metrics[name]), total / count, 1e-3, name, 1e-5)
    for kind in ("per_row", "per_sequence"):
        for name, values in getattr(expected, kind).items():
            bounds.assert_within(to_torch(getattr(details, kind)[name]), values, 1e-3, name)


@pytest.mark.parametrize("through", ["values", "entropy", "both"])
@pytest.mark.parametrize("objective", [lossd.LogProbs(), lossd.JSD()], ids=label)
def test_token_values_take_any_upstream_gradient(client, objective, through):
    call = random_call(objective)
    weights = [calls.noise(4, 7, seed=seed) for seed in (1, 2)]
    used = [through != "entropy", through != "values"]
    leaves, arrays, options = split(call)
    function = lj.token_divergence if objective == lossd.JSD() else lj.token_logprobs

    def loss(leaves):
        out = function(**leaves, **arrays, **options, client=client)
        return sum((out[i] * to_jax(weights[i])).sum() for i in (0, 1) if used[i])

    call |= {"row_weights": weights[0] * used[0], "entropy_weights": weights[1] * used[1]}
    expected = oracle.evaluate(objective, **call, denominator=1 if "teacher_head" in call else None)
    value, gradients = jax.value_and_grad(jax.jit(loss))(leaves)
    bounds.assert_loss(to_torch(value), expected.loss)
    assert_gradients(gradients, expected, torch.float32)


@pytest.mark.served
def test_a_frozen_head_costs_one_upload_and_no_gradient(server, client, monkeypatch):
    call, uploads = random_call(lossd.CrossEntropy(), vocab=5003), record_uploads(monkeypatch)
    leaves, arrays, _ = split(call)
    hidden, weight, bias = leaves.values()

    def loss(hidden, *head):
        return lj.fused_loss(lossd.CrossEntropy(), hidden, *head, **arrays, client=client).loss

    head = client.put_head("frozen", weight, bias)
    before = server.metric("sent_bytes_total")
    for gradient in (
        jax.jit(jax.grad(loss))(hidden, weight, bias),
        jax.grad(jax.jit(loss))(hidden, weight, bias),
        jax.grad(lambda both: loss(both[0], *jax.lax.stop_gradient(both[1:])))(
            (hidden, weight, bias)
        )[0],
        jax.jit(jax.grad(lambda hidden: loss(hidden, head)))(hidden),
    ):
        expected = oracle.evaluate(lossd.CrossEntropy(), **call)
        assert_gradients({"hidden": gradient}, expected, torch.float32)
    assert server.metric("sent_bytes_total") - before < weight.nbytes / 10
    assert len(uploads) == 2  # One of the arrays, and one by put_head.


def local_jsd(logits, teacher_logits, live):
    q, p = jax.nn.log_softmax(logits), jax.nn.log_softmax(teacher_logits)
    mixed = jnp.logaddexp(p, q) - jnp.log(2)
    return ((jnp.exp(p) * (p - mixed) + jnp.exp(q) * (q - mixed)).sum(-1) / 2 * live).sum()


@pytest.mark.parametrize("names", [["capped"], ["capped", "scaled"]], ids="+".join)
def test_training_from_teachers_by_name_matches_jax_alone(client, served, teachers, names):
    """With tied embeddings, micro-batches under scan and checkpoint, and traced token ids."""
    ids, mask, labels = models.padded_batch()
    choice = torch.arange(4) % len(names)
    logits = torch.stack([teachers[name](ids, mask).logits for name in names])[choice, range(4)]
    batches = [to_jax(t.unflatten(0, (2, 2))) for t in (ids, mask, labels, choice, logits)]
    named = [served.teacher(name, models.tokenizer()) for name in names]
    width = 5 + len(names)
    start = {"table": to_jax(calls.noise(models.VOCAB, width)), "body": jnp.eye(width)}

    def train(remote):
        @jax.checkpoint
        def loss(weights, tokens, ids, mask, labels, choice, logits):
            hidden = jnp.tanh(weights["table"][ids[:, :-1]] @ weights["body"])
            if not remote:
                return local_jsd(hidden @ weights["table"].T, logits[:, :-1], labels >= 0) / tokens
            states = lj.teacher_states(named, ids, mask, choice=choice)[:, :-1]
            inputs = dict(labels=labels, denominator=lossd.Denominators(tokens=tokens))
            inputs["client"] = client
            return lj.fused_loss(
                lossd.JSD(), hidden, weights["table"], teacher_hidden=states, **inputs
            ).loss

        @jax.jit
        @jax.value_and_grad
        def step(weights, batches):
            tokens = (batches[2] >= 0).sum()
            return jax.lax.map(lambda batch: loss(weights, tokens, *batch), batches).sum()

        weights, losses = start, []
        for _ in range(4):
            value, gradients = step(weights, batches)
            weights = jax.tree.map(jnp.subtract, weights, gradients)
            losses.append(value)
        return [jnp.stack(losses), *(weights[name] - start[name] for name in start)]

    for actual, expected in zip(train(True), train(False), strict=True):
        assert expected.any()
        bounds.assert_within(to_torch(actual), to_torch(expected), 1e-4)
    if client is served:
        assert sum(head.hidden == width for head in client.list_heads()) == 1


@pytest.mark.served
def test_a_policy_leaves_no_old_versions_and_does_not_evict_its_reference(client, monkeypatch):
    uploads, hidden, labels = record_uploads(monkeypatch), jnp.ones((3, 8)), jnp.arange(3)
    policy, reference = (to_jax(calls.noise(223, 8, seed=seed)) for seed in (0, 1))

    @jax.jit
    @jax.grad
    def gradient(*weights):
        ours, theirs = (lj.token_logprobs(hidden, w, labels, client=client).values for w in weights)
        return ((ours - theirs) ** 2).sum()

    for _ in range(5):
        policy = (policy - 0.01 * gradient(policy, reference)).block_until_ready()
        assert sum(head.vocab == 223 for head in client.list_heads()) == 2
    assert len(uploads) <= 7  # Each policy, and the reference at most twice.


def test_vmap_and_a_loss_for_each_row(client):
    objective = lossd.CrossEntropy(reduction="none")
    call = random_call(objective)
    leaves, arrays, _ = split(call)

    def of_sequence(hidden, weight, bias, labels):
        return lj.fused_loss(objective, hidden, weight, bias, labels=labels, client=client).loss

    def total(leaves):
        each = jax.vmap(of_sequence, (0, None, None, 0))
        return each(leaves["hidden"], leaves["weight"], leaves["bias"], arrays["labels"]).sum()

    expected = oracle.evaluate(lossd.CrossEntropy(reduction="sum"), **call)
    assert_gradients(jax.grad(total)(leaves), expected, torch.float32)


def test_bad_arguments_are_named(client):
    leaves, arrays, _ = split(random_call(lossd.CrossEntropy()))

    def loss(**more):
        given = leaves | arrays | more
        return lj.fused_loss(lossd.CrossEntropy(), **given, client=client).loss.block_until_ready()

    for name in ("grad_weight", "lables", "teacher_softcap"):
        with pytest.raises(lossd.InvalidArgument, match=name):
            loss(**{name: 1})
    with pytest.raises(lossd.InvalidArgument, match="softcap is traced"):
        jax.jit(lambda softcap: loss(softcap=softcap))(3.0)
    with pytest.raises(Exception, match="names 'kl', but CrossEntropy has accuracy"):
        loss(metrics=["kl"])
    with pytest.raises(Exception, match="labels has 1000") as caught:
        loss(labels=jnp.full_like(arrays["labels"], 1000))
    assert "wrong type" not in str(caught.value)


@pytest.mark.parametrize("adapted", ["weight", "teacher_weight"])
def test_a_head_with_a_base_is_the_two_side_by_side(client, adapted):
    objective = lossd.JSD()
    call = random_call(objective, torch.float32)
    expected = oracle.evaluate(objective, **call)
    leaves, arrays, options = split(call)
    given = leaves | arrays | options
    prefix = adapted.removesuffix("weight")
    whole = np.asarray(given[adapted])
    head_options = {
        name: given.pop(prefix + name)
        for name in ("bias", "logit_scale", "softcap")
        if prefix + name in given
    }
    base = client.put_head("base", whole[:, :-4])
    given[adapted] = client.put_head("adapted", whole[:, -4:], **head_options, base=base)

    def loss(hidden):
        return lj.fused_loss(objective, **given | {"hidden": hidden}, client=client).loss

    gradient = jax.jit(jax.grad(loss))(given["hidden"])
    assert_gradients({"hidden": gradient}, expected, torch.float32)


def test_across_tokenizers(client):
    call = across()
    leaves, arrays, options = split(call)

    def loss(leaves, arrays):
        return lj.fused_loss(lossd.JSD(), **leaves, **arrays, **options, client=client).loss

    value, gradients = jax.jit(jax.value_and_grad(loss))(leaves, arrays)
    expected = oracle.evaluate(lossd.JSD(), **call)
    bounds.assert_loss(to_torch(value), expected.loss)
    assert_gradients(gradients, expected, torch.float32)
    with pytest.raises(lossd.InvalidArgument, match="share a term"):
        lj.token_divergence(**leaves, **arrays, **options, client=client)

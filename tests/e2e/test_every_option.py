"""No field of a header is dropped on its way to the engine.

The fields come from the protocol's descriptors, so a new one is tested without a change here. An
option must change the result. Any other field must change it, or have the call refused.
"""

import itertools

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from lossd.v1 import compute_pb2, distribution_pb2, head_pb2, objective_pb2
from tests.e2e.harness import Server
from tests.e2e.stock import Stock, noise, spec_of

ROWS, VOCAB, WIDTH = 16, 11, 8
REF = {"name": "head", "version": bytes(16)}
WEIGHT, HIDDEN = noise(VOCAB, WIDTH) / 2, noise(ROWS, WIDTH, seed=1)
LABELS = np.array([-100, *range(ROWS - 1)]).clip(max=VOCAB - 1)
TEACHER = {"teacher_hidden": HIDDEN + noise(ROWS, WIDTH, seed=2) / 4}
SEQUENCES = {"sequence_offsets": np.array([0, 3, 8, 12, ROWS])}
LOGITS = HIDDEN @ WEIGHT.T
LOG_PROBS = LOGITS[np.arange(ROWS), LABELS.clip(0)] - np.log(np.exp(LOGITS).sum(1))
# Near enough to the policy for some ratios to be clipped, and others not.
POLICY = {
    "advantages": np.float32([1, -1, 0.5, -2]),
    "old_log_probs": LOG_PROBS + np.resize(np.float32([0.5, -0.6, 0.2, -0.15]), ROWS),
}
# Besides hidden states and labels. Each loss takes one of these at least.
INPUTS = [
    {},
    {"class_weights": noise(VOCAB) ** 2},
    TEACHER,
    SEQUENCES,
    SEQUENCES | TEACHER,
    SEQUENCES | TEACHER | {"desirable": np.array([1, 0, 0, 1])},
    SEQUENCES | TEACHER | POLICY,
]
PROBABILITIES = np.exp(noise(2, ROWS, VOCAB, seed=4)) / VOCAB
VALUES = {Field.TYPE_DOUBLE: [0.11, 0.37, 1.3, 1.7], Field.TYPE_INT64: [5, 9]}
VALUES[Field.TYPE_BOOL] = [False, True]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    log = tmp_path_factory.mktemp("options") / "log"
    with Server(log, device="cpu") as server, Stock(server) as stock:
        stock.put_head("head", WEIGHT)
        yield stock


def outcome(stock, rpc, requests):
    """A list of the numbers that come back or, for a refusal, its message."""
    try:
        responses = list(stock.stream(rpc, requests))
    except grpc.RpcError as error:
        assert error.code() != grpc.StatusCode.UNAVAILABLE
        return error.details()
    for response in responses:
        if rpc != "PutHead" and response.HasField("summary"):
            response.summary.ClearField("timings")
    return sorted(str(each) for each in responses if "call_id" not in str(each))


def differ(outcomes):
    return len({tuple(each) for each in outcomes if isinstance(each, list)}) > 1


def call(inputs, **fields):
    """A call's messages."""
    inputs = {"hidden": HIDDEN, "labels": LABELS} | inputs
    named = {f"INPUT_{name.upper()}": array for name, array in inputs.items()}
    header = {
        "head": REF,
        "teacher_head": REF if "teacher_hidden" in inputs else None,
        "inputs": [{"input": name, "tensor": spec_of(array)} for name, array in named.items()],
        "outputs": [{"output": "OUTPUT_GRAD_INPUT"}],
    }
    pieces = [{"piece": {"input": name, "data": array.tobytes()}} for name, array in named.items()]
    return [{"header": compute_pb2.ComputeHeader(**header | fields)}, *pieces]


def distribution_call(inputs, **fields):
    student, teacher = PROBABILITIES
    header = {"student": spec_of(student), "labels": LABELS.tobytes(), "block_rows": ROWS}
    header |= {"grad_dtype": "D_TYPE_FLOAT32"} | fields
    block = {"student": student.tobytes()}
    if "class_weights" in inputs:
        header["class_weights"] = inputs["class_weights"].tobytes()
    if "teacher_hidden" in inputs:
        header["teacher"], block["teacher"] = spec_of(teacher), teacher.tobytes()
    return [{"header": distribution_pb2.DistributionHeader(**header)}, {"block": block}]


RPCS = {
    "Compute": (objective_pb2.Objective.DESCRIPTOR, call, INPUTS),
    "ComputeDistribution": (
        distribution_pb2.DistributionObjective.DESCRIPTOR,
        distribution_call,
        INPUTS[:3],
    ),
}
OPTIONS = [
    pytest.param(rpc, loss, option, id=option.full_name)
    for rpc, (objective, _, _) in RPCS.items()
    for loss in objective.fields
    for option in loss.message_type.fields
]


@pytest.mark.parametrize(("rpc", "loss", "option"), OPTIONS)
def test_an_option_changes_the_result_of_some_variant_of_its_loss(stock, rpc, loss, option):
    _, make, all_inputs = RPCS[rpc]
    # Without presence a zero is not sent, and the engine's default would take its place.
    assert option.has_presence or option.type == Field.TYPE_BOOL

    def run(inputs, options):
        return outcome(stock, rpc, make(inputs, objective={loss.name: options}))

    def values(field):
        if field.type != Field.TYPE_STRING:
            return VALUES[field.type]
        refusals = (run(inputs, {field.name: "?"}) for inputs in all_inputs)
        return next(each for each in refusals if "one of: " in each).split("of: ")[1].split(", ")

    words = [field for field in loss.message_type.fields if field.type == Field.TYPE_STRING]
    variants = [{}, *({field.name: word} for field in words for word in values(field))]
    tried = values(option)
    assert any(
        differ(run(inputs, variant | {option.name: value}) for value in tried)
        for variant, inputs in itertools.product(variants, all_inputs)
    )


@pytest.mark.parametrize("rpc", RPCS)
def test_an_objective_holds_nothing_but_its_loss(rpc):
    objective = RPCS[rpc][0]
    assert list(objective.fields) == list(objective.oneofs_by_name["kind"].fields)


@pytest.mark.parametrize("name", objective_pb2.Denominators.DESCRIPTOR.fields_by_name)
def test_a_denominator_divides_some_loss_and_is_ignored_by_none(stock, name):
    divides = False
    for rpc, (objective, make, all_inputs) in RPCS.items():
        for loss, inputs in itertools.product(objective.fields_by_name, all_inputs):
            requests = [make(inputs, objective={loss: {}}, denominators={name: n}) for n in (3, 7)]
            outcomes = [outcome(stock, rpc, each) for each in requests]
            assert differ(outcomes) or isinstance(outcomes[0], str), (rpc, loss)
            divides |= differ(outcomes)
    assert divides


def paths(message, skipped):
    """To each field, through the messages that are set, and the first of each list of them."""
    for field in message.DESCRIPTOR.fields:
        if field.name in skipped:
            continue
        if field.message_type and (field.is_repeated or message.HasField(field.name)):
            yield from ((field, *rest) for rest in paths(inner(message, field), skipped))
        else:
            yield (field,)


def inner(message, field):
    value = getattr(message, field.name)
    return value[0] if field.is_repeated else value


def changed(message, path):
    """Copies of the message, with other values in that field."""
    *outer, field = path
    others = {Field.TYPE_STRING: ["?", ""], Field.TYPE_BYTES: [b"?"], Field.TYPE_MESSAGE: [None]}
    for value in (VALUES | others).get(field.type, [-1]):
        owner = copy = type(message).FromString(message.SerializeToString())
        for step in outer:
            owner = inner(owner, step)
        if field.message_type:
            getattr(owner, field.name).SetInParent()
        elif field.is_repeated:
            getattr(owner, field.name).append(value)
        else:
            setattr(owner, field.name, value)
        yield copy


def unnoticed(run, all_requests, skipped):
    """The fields of the headers that make no difference in any of these streams."""
    fields, noticed = set(), set()
    for first, *rest in all_requests:
        usual = run([first, *rest])
        assert isinstance(usual, list), usual
        for path in paths(first["header"], skipped):
            name = ".".join(field.name for field in path)
            outcomes = [run([{"header": each}, *rest]) for each in changed(first["header"], path)]
            is_number = path[-1].type == Field.TYPE_DOUBLE
            fields.add(name)
            if differ(outcomes) if is_number else any(each != usual for each in outcomes):
                noticed.add(name)
    return fields - noticed


@pytest.mark.parametrize("rpc", RPCS)
def test_the_rest_of_a_calls_header_is_noticed(stock, rpc):
    make = RPCS[rpc][1]
    requests = [make(TEACHER, objective={"kl": {}}), make({}, objective={"cross_entropy": {}})]
    tested_above = {"objective", "denominators"}
    assert not unnoticed(lambda each: outcome(stock, rpc, each), requests, tested_above)


def test_every_field_of_a_head_and_its_norm_is_noticed(stock):
    ref = REF | {"name": "normed"}

    def upload(**norm):
        spec = {"ref": ref, "weight": spec_of(WEIGHT), "norm": norm}
        header = head_pb2.PutHeadHeader(spec=spec, norm_weight=noise(WIDTH).tobytes())
        return [{"header": header}, {"weight": WEIGHT.tobytes()}]

    def run(requests):
        next(stock.ask("DropHead", name="normed"))
        if isinstance(refused := outcome(stock, "PutHead", requests), str):
            return refused
        return outcome(
            stock, "Compute", call({}, objective={"log_probs": {}}, head=ref, outputs=[])
        )

    uploads = [upload(kind="NORM_KIND_RMS", eps=0), upload(kind="NORM_KIND_DYT", alpha=1)]
    assert unnoticed(run, uploads, set()) == {"keep"}  # Which shows only when a lease ends.

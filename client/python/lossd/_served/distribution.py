"""A loss on full distributions through a server."""

from lossd import _core
from lossd._base import spec
from lossd._base.arrays import kind_of
from lossd._base.host_inputs import HostInputs
from lossd._base.transfers import Incoming, outgoing
from lossd._served.call import unpack
from lossd.distribution import Request, Result


def compute(client: _core.Client, request: Request) -> Result:
    kind, shape = kind_of(request.student), tuple(request.student.shape)
    settings = request.settings() | {"upstream_scale": request.upstream_scale}
    text, fetched = spec.describe(request.objective, settings), HostInputs.of(kind, request.inputs)
    sent = {"student": request.student, "teacher": request.teacher}
    tensors = {name: outgoing(array) for name, array in sent.items() if array is not None}
    dtypes = {"grad": request.grad_dtype, "elements": "float32" if request.elements else None}
    rooms = {name: Incoming(kind, shape, dtype) for name, dtype in dtypes.items() if dtype}
    for name, room in rooms.items():
        room.begin()
        tensors[name] = room.tensor
    objective = request.objective.to_proto().SerializeToString()
    result = unpack(
        client.compute_distribution(objective, text, *fetched, tensors), kind, shape[:-1]
    )
    grad, elements = (rooms[name].end() if name in rooms else None for name in dtypes)
    return Result(result.loss, grad, elements, result.per_row, result.totals, result.live_rows)

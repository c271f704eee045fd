"""Which of the two routes a loss takes."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from lossd.client import Client, default_client
from lossd.engine import Engine
from lossd.head import Head
from lossd.teacher import Teacher, TeacherStates

Route: TypeAlias = Client | Engine

_ON_A_SERVER = (Head, Teacher, TeacherStates)
_DEFAULT_ENGINE = Engine()


def uses_a_server(client: Route | None, arguments: Iterable[object] = ()) -> bool:
    """Whether the loss runs on a server, or any of its arguments is a head or teacher by name."""
    if any(isinstance(argument, _ON_A_SERVER) for argument in arguments):
        return True
    return bool(os.environ.get("LOSSD_ADDRESS")) if client is None else isinstance(client, Client)


def choose_route(client: Route | None, *arguments: object) -> Route:
    """The one that was given; or else an argument's, or $LOSSD_ADDRESS's; or the engine."""
    if client is not None:
        return client
    for argument in arguments:
        if isinstance(argument, _ON_A_SERVER):
            own: Route = argument.client if isinstance(argument, Head) else argument.route
            return own
    return default_client() if uses_a_server(None) else _DEFAULT_ENGINE

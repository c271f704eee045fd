"""Which of the two routes a loss takes."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from lossd.client import Client, default_client
from lossd.engine import Engine
from lossd.head import Head
from lossd.teacher import Teacher
from lossd.teacher_states import TeacherStates

Route: TypeAlias = Client | Engine

_ON_A_SERVER = (Head, Teacher, TeacherStates)
_DEFAULT_ENGINE = Engine()


def names_a_server(client: Route | None, arguments: Iterable[object] = ()) -> bool:
    """Through client=, or else through one of a call's arguments or $LOSSD_ADDRESS."""
    if client is not None:
        return not isinstance(client, Engine)
    if any(isinstance(argument, _ON_A_SERVER) for argument in arguments):
        return True
    return bool(os.environ.get("LOSSD_ADDRESS"))


def choose_route(client: Route | None, *arguments: object) -> Route:
    """The one that was given; or else an argument's server, or $LOSSD_ADDRESS's; or the engine."""
    if client is not None:
        return client
    if not names_a_server(None, arguments):
        return _DEFAULT_ENGINE
    own = (argument.client for argument in arguments if isinstance(argument, _ON_A_SERVER))
    return next(own, None) or default_client()

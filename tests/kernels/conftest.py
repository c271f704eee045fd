import pytest

from tests.routes import EngineOn


@pytest.fixture(scope="session")
def row_by_row_client(backend, route, connect):
    """Of a server whose chunks are one row each, or an engine with room for hardly more."""
    if route == "engine":
        return EngineOn(backend, "26KiB")
    return connect(workspace="1MiB", chunk_rows=1)

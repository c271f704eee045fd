import pytest

import lossd


@pytest.fixture(scope="session")
def row_by_row_client(backend):
    """Of a server whose chunks are one row each."""
    with (
        lossd.local_server(**backend, workspace="1MiB", chunk_rows=1) as address,
        lossd.Client(address) as client,
    ):
        yield client

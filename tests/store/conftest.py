import pytest

import kvstore


@pytest.fixture
def local():
    with kvstore.create("local") as kv:
        yield kv

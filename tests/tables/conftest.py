import pytest

import kvstore
import kvstore.tables  # Before any fork, so that workers need not load it again.


@pytest.fixture
def kv():
    with kvstore.create("local") as kv:
        yield kv

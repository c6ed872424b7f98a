import contextlib

import pytest

from tests.cluster.lab import Lab


@pytest.fixture
def make_lab(tmp_path):
    with contextlib.ExitStack() as labs:
        yield lambda *arguments, **options: labs.enter_context(Lab(tmp_path, *arguments, **options))


@pytest.fixture
def lab(make_lab):
    return make_lab()

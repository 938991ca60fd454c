import pytest

import jaxrl
from tests import tiny


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    tiny.write_recorded(folder, "qwen2_window")
    return jaxrl.load(folder)

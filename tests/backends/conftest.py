import pytest

from tests.backends.vulkan_bench import Bench


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.backend.close()

import pytest

from tests.support.kube.mock_api import mock_api


@pytest.fixture
async def mock(tmp_path):
    async with mock_api(tmp_path) as server:
        yield server

import pytest

from tests.harness.model_server import ModelServer, serving
from tests.harness.talking import Chat


@pytest.fixture
async def server():
    async with ModelServer().listening() as server:
        yield server


@pytest.fixture
async def pool(redis, server):
    async with serving(redis, server.url) as pool:
        yield pool


@pytest.fixture
async def chat(relay, pool):
    return await Chat.create(relay, pool)

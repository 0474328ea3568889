import pytest

from tests.harness.buckets import Folder
from tests.harness.credentials import SECRET, token
from tests.harness.talking import Chat


@pytest.fixture(scope="package")
def site(shared_stack):
    """A Redis has one archive, so these tests share one of their own."""
    redis, place = shared_stack.redis(), Folder(shared_stack)
    replica = shared_stack.relay(redis, archive=place.url, archive_after=0.3, jwt_secret=SECRET)
    replica.redis, replica.place = redis, place
    return replica


@pytest.fixture
def chat(site, session):
    return Chat(site, session, token(sub="ann"))

"""The official DataWorks SDK, with only its endpoint changed."""

from alibabacloud_dataworks_public20240518.client import Client
from alibabacloud_tea_openapi.models import Config


def sdk(relay, key_id="test-key", secret="test-secret"):
    # Without explicit credentials the SDK would look for a cloud metadata service.
    endpoint = f"127.0.0.1:{relay.port}"
    return Client(Config(access_key_id=key_id, access_key_secret=secret, endpoint=endpoint, protocol="http"))

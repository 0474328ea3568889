"""The headers of the Standard Webhooks specification, and the secrets that sign them."""

import base64
import logging
import time
from datetime import UTC, datetime

import standardwebhooks

from relay.server.webhooks.payloads import id_of
from relay.settings import Settings, read_file

logger = logging.getLogger("relay")

_MIN_SECRET_BYTES = 24
_READ_AGAIN_SECONDS = 2.0
_ADVICE = 'try `echo "whsec_$(openssl rand -base64 32)"`'


class Signer:
    def __init__(self, settings: Settings) -> None:
        """Raises ValueError unless there is a secret, and all are well-formed."""
        self._settings, self._problem = settings, ""
        self._keys, self._read_at = _keys(settings), time.monotonic()

    def headers(self, body: bytes) -> dict[str, str]:
        """The time is this attempt's, since a receiver refuses a signature that is some minutes old."""
        if self._settings.webhook_secret_file and time.monotonic() > self._read_at + _READ_AGAIN_SECONDS:
            self._read_again()
        webhook_id, now = id_of(body), datetime.fromtimestamp(int(time.time()), UTC)
        return {
            "webhook-id": webhook_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(key.sign(webhook_id, now, body) for key in self._keys),
        }

    def _read_again(self) -> None:
        self._read_at = time.monotonic()
        try:
            self._keys, self._problem = _keys(self._settings), ""
        except ValueError as error:
            if self._problem != str(error):
                logger.error("%s. The secrets from before still sign", error)
            self._problem = str(error)


def _keys(settings: Settings) -> list[standardwebhooks.Webhook]:
    keys = [_key(secret, "--webhook-secret") for secret in settings.webhook_secret]
    if path := settings.webhook_secret_file:
        if not (lines := read_file(settings, "webhook_secret_file").split()):
            raise ValueError(f"--webhook-secret-file: {path} is empty")
        keys += [_key(secret, f"--webhook-secret-file: each line of {path}") for secret in lines]
    if not keys:
        raise ValueError(f"--webhook needs --webhook-secret or --webhook-secret-file; {_ADVICE}")
    return keys


def _key(secret: str, source: str) -> standardwebhooks.Webhook:
    """The library skips what is not base64, and a receiver's library in another language may not."""
    text = secret.strip().removeprefix("whsec_")
    try:
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_SECRET_BYTES:
        raise ValueError(
            f"{source} must be whsec_ and the base64 of {_MIN_SECRET_BYTES} bytes or more; {_ADVICE}"
        )
    return standardwebhooks.Webhook(key)

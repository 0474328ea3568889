"""Sets up the log on standard error, as text or in JSON Lines. A record's `facts` become fields."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from relay.cli.terminal import printable
from relay.settings import Settings


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        facts = "".join(
            f" {name}={_quoted_if_needed(value)}" for name, value in getattr(record, "facts", {}).items()
        )
        line = f"{_time(record)} {record.levelname:<7} {record.getMessage()}{facts}".replace("\n", "\\n")
        if record.exc_info:  # It is indented, so that a user's text in it cannot pass for a line of the log.
            line += "\n    " + self.formatException(record.exc_info).replace("\n", "\n    ")
        return printable(line)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields | getattr(record, "facts", {}) | fields, default=str)


def _time(record: logging.LogRecord) -> str:
    return (
        datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    )


def _quoted_if_needed(value: Any) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if not text or set(text) & set(' "=') else text


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _TextFormatter())
    # Libraries log only warnings, because their lower levels include URLs, which may hold secrets.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("relay").setLevel(settings.log_level.upper())
    # Audit lines are already JSON, and no log level may hide them.
    audit_logger = logging.getLogger("relay.audit")
    audit_logger.handlers, audit_logger.propagate = [logging.StreamHandler()], False
    audit_logger.setLevel(logging.INFO)

"""Every setting, declared once. Flags, environment variables and the page of settings come from here."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import platformdirs

KIB = 1024
MIB = 1024 * KIB
LOCAL_URL = "http://127.0.0.1:8750"
_ARCHIVE = re.compile(r"file:///[^?#]+|(s3|gs|az)://[\w.-]+(/[^?#]*)?")


def transit_seconds(size: int) -> float:
    """How long frames of this size may take on a slow link, on top of the time for an answer."""
    return size / (128 * KIB)


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


@dataclass(frozen=True)
class About:
    """What the command line and the reference page know of a setting."""

    group: str
    help: str
    unit: str = ""
    env: str = ""
    least: float = 0.001
    most: float = 1e12
    choices: tuple[str, ...] = ()
    kind: type | None = None
    """The type of a number whose default is None, which means that it was not given."""
    no_limit: tuple[str, ...] = ()
    """Words that may stand in place of the number. They are kept as `math.inf`."""


def _setting(
    default: Any, group: str, help: str, unit: str = "", *, secret: bool = False, **more: Any
) -> Any:
    about = About(group, help, unit, **more)
    return dataclasses.field(default=default, repr=not secret, metadata={"about": about})


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """A relay's or a writer's configuration. Raises ValueError, naming the flag, for a bad value."""

    redis: str = _setting(
        "", "redis", "Redis to use. Without it, the embedded one in the data folder.", "URL", secret=True)
    redis_password: str = _setting(
        "", "redis", "Redis password, if the URL has none.", "TEXT", secret=True)
    redis_password_file: str = _setting(
        "", "redis", "File that holds the Redis password. It is read again while running.", "FILE")
    sentinel_username: str = _setting(
        "", "redis", "User on the Sentinels themselves.", "NAME")
    sentinel_password: str = _setting(
        "", "redis", "Password of the Sentinels themselves.", "TEXT", secret=True)
    sentinel_password_file: str = _setting(
        "", "redis", "File that holds the Sentinels' password.", "FILE")
    redis_timeout: float = _setting(
        5.0, "redis", "Silence after which a Redis connection counts as dead.", "SECONDS")
    min_replicas: int | None = _setting(
        None, "redis", "A write waits for every Redis replica that is in sync. With this, it is also refused "
        "unless so many have it. 0 turns all waiting off.", "N", kind=int, least=0)
    prefix: str = _setting(
        "relay", "redis", "First part of every Redis key.", "TEXT")
    data_dir: str = _setting(
        "", "redis", "Folder of the embedded Redis. Without it, acp-relay in your data folder.", "DIR")

    retention: float | None = _setting(
        None, "policy", "How long a session is kept after its last append. A replica stores this for the "
        "whole install. Without it the stored value stays, which at first is forever.", "SECONDS|forever",
        kind=float, no_limit=("forever",))
    max_frames: float | None = _setting(
        None, "policy", "Newest frames that a session keeps in Redis. It is stored like --retention, and at "
        "first is unlimited.", "N|unlimited", kind=int, no_limit=("unlimited", "forever"))

    max_frame_bytes: int = _setting(
        16 * MIB, "log", "Largest frame.", "BYTES")
    max_depth: int = _setting(
        128, "log", "Deepest nesting of objects and arrays in a frame.", "N", least=8, most=500)
    lease: float = _setting(
        15.0, "log", "How long a Publisher holds its turn without renewing.", "SECONDS", most=86400)
    turn_timeout: float = _setting(
        600.0, "log", "How long a turn without a lease may go without an append.", "SECONDS")
    cancel_timeout: float = _setting(
        30.0, "log", "How long a turn may run on after a cancel.", "SECONDS")

    archive: str = _setting(
        "", "archiving", "Bucket or folder for older entries: file://, s3://, gs:// or az://. Without it, "
        "the embedded Redis uses archive in the data folder.", "URL")
    archive_after: float = _setting(
        300.0, "archiving", "How long a session is idle before it moves there.", "SECONDS")

    url: str = _setting(
        "", "client", f"Relay to talk to. Without it, {LOCAL_URL}.", "URL")
    token: str = _setting(
        "", "client", "Token or worker key to show the relay.", "TEXT", secret=True)
    token_file: str = _setting(
        "", "client", "File whose first line is the token. It is read again when that is refused.", "FILE")

    publish_timeout: float | None = _setting(
        None, "publisher", "How long a writer retries before it gives frames up. Without it, until it is "
        "closed.", "SECONDS", kind=float)
    publish_buffer_bytes: int = _setting(
        32 * MIB, "publisher", "Unacknowledged frames that a writer holds. It keeps as many "
        "acknowledged ones, to repair a failover.", "BYTES")
    join_text: bool = _setting(
        True, "publisher", "While a writer is busy, join a message's tokens of up to 50 ms into one frame.")

    host: str = _setting(
        "127.0.0.1", "server", "Address to listen on.", "ADDRESS")
    # Kubernetes fills RELAY_PORT and RELAY_METRICS_PORT for Services of those names.
    port: int = _setting(
        8750, "server", "Port to listen on; 0 picks a free one.", "PORT",
        env="RELAY_LISTEN_PORT", least=0, most=65535)
    metrics_port: int = _setting(
        0, "server", "Serve /metrics on this port alone; 0 keeps it on the main one.", "PORT",
        env="RELAY_METRICS_LISTEN_PORT", least=0, most=65535)
    heartbeat: float = _setting(
        15.0, "server", "How often a stream gets a heartbeat.", "SECONDS")
    queue_timeout: float = _setting(
        60.0, "server", "How long a prompt waits for a worker.", "SECONDS")
    pool: tuple[str, ...] = _setting(
        (), "server", "Pool that exists even with no worker, and how long its prompts wait for one.",
        "NAME[=SECONDS]")
    import_from_clients: tuple[str, ...] = _setting(
        (), "server", "Pool whose new chats may begin with the earlier messages that a client sends. Its "
        "agent then sees a history that the client has written.", "POOL")
    drain_delay: float = _setting(
        2.0, "server", "How long a replica keeps serving, unready, after SIGTERM.", "SECONDS", least=0)
    drain_seconds: float = _setting(
        10.0, "server", "Time over which it then closes its streams.", "SECONDS", least=0)
    viewer: bool = _setting(
        True, "server", "Serve the viewer at /.")
    audit: bool = _setting(
        True, "server", "Log a JSON line for what each caller does, and for each turn that ends.")
    audit_titles: bool = _setting(
        False, "server", "Put the titles of approved tools in the audit record. A title can quote a command, "
        "with its secrets.")

    webhook: str = _setting(
        "", "webhooks", "Where to post each event, such as the end of a turn.", "URL", secret=True)
    webhook_secret: tuple[str, ...] = _setting(
        (), "webhooks", "Secret that signs them: whsec_ and the base64 of 24 bytes or more. All sign.",
        "TEXT", secret=True)
    webhook_secret_file: str = _setting(
        "", "webhooks", "File of such secrets, one a line. It is read again while running.", "FILE")
    webhook_timeout: float = _setting(
        15.0, "webhooks", "Time that the receiver has to answer.", "SECONDS", most=300)
    max_webhook_requests: int = _setting(
        32, "webhooks", "Most requests that a replica has open to the receiver.", "N", most=1000)
    max_webhook_backlog: int | None = _setting(
        None, "webhooks", "Most webhooks that wait in Redis. Beyond that the oldest are given up. Without "
        "it, about as many as fill a tenth of Redis's maxmemory, up to a million.", "N", kind=int)

    allow_anonymous: bool = _setting(
        False, "access", "Serve other hosts than this one with no credentials configured.")
    cors_origin: tuple[str, ...] = _setting(
        (), "access", "Web origin that may call the relay, or *.", "ORIGIN")
    jwks_url: str = _setting(
        "", "access", "Where the public keys that sign tokens are published.", "URL")
    access_keys: str = _setting(
        "", "access", "JSON list of DataWorks access keys.", "FILE")
    worker_keys: str = _setting(
        "", "access", "Folder of workers' keys: a file for each pool, named after it, with one key a line. "
        "It is read again while running.", "DIR")

    jwt_secret: tuple[str, ...] = _setting(
        (), "tokens", "HS256 secret of 32 bytes or more. The first signs; all verify.", "TEXT", secret=True)
    jwt_secret_file: str = _setting(
        "", "tokens", "File of such secrets, one a line.", "FILE")
    jwt_issuer: str = _setting(
        "", "tokens", "The iss claim that a token must have.", "TEXT")
    jwt_audience: str = _setting(
        "", "tokens", "The aud claim that a token must have.", "TEXT")
    jwt_scope_claim: tuple[str, ...] = _setting(
        (), "claims", "Claim that holds a token's scopes, in place of scope.", "NAME")
    jwt_scope_prefix: str = _setting(
        "", "claims", "What each scope begins with. Scopes without it do not count.", "TEXT")
    jwt_default_scope: tuple[str, ...] = _setting(
        (), "claims", "Scope of a token that has none, such as read or prompt.", "SCOPE")
    jwt_sessions_claim: str = _setting(
        "sessions", "claims", "Claim that lists a token's sessions.", "NAME")
    jwt_sessions: str = _setting(
        "", "claims", "Sessions of a token that lacks that claim, such as {sub}:*.", "TEMPLATE")
    jwt_pass_claim: tuple[str, ...] = _setting(
        (), "claims", "Claim of a prompt's token that its endpoint or Python function is given.", "NAME")

    max_body_bytes: int = _setting(
        32 * MIB, "limits", "Largest request body.", "BYTES")
    max_file_bytes: int = _setting(
        50 * MIB, "limits", "Largest uploaded file. The files of one prompt may have twice this.", "BYTES")
    max_session_file_bytes: int = _setting(
        1024 * MIB, "limits", "Most that the files of one session may have together.", "BYTES")
    max_batch_frames: int = _setting(
        10_000, "limits", "Most frames in one request.", "N")
    max_header_bytes: int = _setting(
        32 * KIB, "limits", "Largest request line plus headers.", "BYTES")
    header_timeout: float = _setting(
        10.0, "limits", "Time a client has to send its headers.", "SECONDS")
    body_timeout: float = _setting(
        60.0, "limits", "Time a client has to send its body.", "SECONDS")
    max_streams: int = _setting(
        20_000, "limits", "Most open streams on a replica.", "N")
    max_streams_per_subject: int = _setting(
        200, "limits", "Most open streams on a replica for one token subject.", "N")
    stall_timeout: float = _setting(
        60.0, "limits", "How long a reader that takes nothing keeps its socket.", "SECONDS")
    max_buffered_bytes: int = _setting(
        128 * MIB, "limits", "Memory for request bodies, and as much again for output that readers "
        "have not taken.", "BYTES")
    max_prompts_per_minute: int = _setting(
        60, "limits", "Most prompts from one token subject, across replicas.", "N")
    max_turns_per_subject: int = _setting(
        0, "limits", "Most sessions in which one subject has turns at once, across replicas; 0 for any.",
        "N", least=0)

    max_turns: int = _setting(
        8, "worker", "Most turns that a worker runs at once.", "N")
    max_waiting_turns: int = _setting(
        1000, "worker", "Most turns that wait on a worker for a person, on top of those.", "N", least=0)
    max_agents: int = _setting(
        32, "worker", "Most agent processes that a worker keeps.", "N")
    idle_timeout: float = _setting(
        900.0, "worker", "How long an idle session keeps its agent process.", "SECONDS")
    max_turn_seconds: float = _setting(
        7200.0, "worker", "Longest that workers run a turn. Suspended time does not count.", "SECONDS")
    permission_timeout: float = _setting(
        1800.0, "worker", "How long a turn waits for the answer to a request.", "SECONDS")
    retries: int | None = _setting(
        None, "worker", "How often another worker takes over a turn whose worker was lost. What was running "
        "then runs again. Without it, 2 with --openai and otherwise 0.", "N", kind=int, least=0, most=100)
    worker_drain_seconds: float | None = _setting(
        None, "worker", "How long running turns may go on after SIGTERM. Without it, as long as a turn may "
        "run.", "SECONDS", kind=float, least=0)
    work_dir: str = _setting(
        "", "worker", "Where each session gets its folder. Without it, work in the data folder.", "DIR")
    mcp_servers: str = _setting(
        "", "worker", "JSON list of the MCP servers that every session gets, in ACP's form.", "FILE")
    acp_version: int = _setting(
        1, "worker", "ACP version to ask the agent for. Version 2 is a preview.", "N", least=1, most=2)
    auth_method: str = _setting(
        "", "worker", "How a stdio agent signs in, if it wants to and offers several ways.", "ID")
    config: tuple[str, ...] = _setting(
        (), "worker", "Value of an agent's option, unless a session has chosen another.", "ID=VALUE")
    allow_config: tuple[str, ...] = _setting(
        (), "worker", "Option, or one value of it, that clients may choose. Without it, only the model "
        "and the thought level.", "ID[=VALUE]")
    approve: tuple[str, ...] = _setting(
        (), "worker", "Kind of tool, such as read, that is allowed without a person; or all.", "KIND")
    setup: str = _setting(
        "", "worker", "Shell command to run unconfined in a session's new folder, with its HOME, before its "
        "agent.", "COMMAND")
    setup_timeout: float = _setting(
        300.0, "worker", "How long that command may take.", "SECONDS")
    remove_folders: bool = _setting(
        True, "worker", "Remove a session's folder and home once the session is deleted or has expired.")
    sandbox: bool = _setting(
        True, "worker", "Confine each stdio agent to its session's folder and a home of its own.")
    share: tuple[str, ...] = _setting(
        (), "worker", "File or folder that every confined agent may read and write.", "PATH")
    share_read_only: tuple[str, ...] = _setting(
        (), "worker", "File or folder that every confined agent may read, such as one in the worker's home.",
        "PATH")
    ag_ui: str = _setting(
        "", "worker", "AG-UI endpoint to run in place of a stdio agent.", "URL", secret=True)
    ag_ui_headers: str = _setting(
        "", "worker", "Headers for that endpoint, as `Name: value`, one a line.", "TEXT", secret=True)
    ag_ui_headers_file: str = _setting(
        "", "worker", "File that holds those headers.", "FILE")
    ai_sdk: str = _setting(
        "", "worker", "AI SDK route to run in place of a stdio agent.", "URL", secret=True)
    ai_sdk_headers: str = _setting(
        "", "worker", "Headers for that route, as `Name: value`, one a line.", "TEXT", secret=True)
    ai_sdk_headers_file: str = _setting(
        "", "worker", "File that holds those headers.", "FILE")
    history_turns: int | None = _setting(
        None, "worker", "Most earlier turns that an endpoint is given. By default it gets them all.", "N",
        kind=int, least=0)

    openai: str = _setting(
        "", "model", "Base URL of a Chat Completions server, whose models are the agent.", "URL", secret=True)
    openai_api_key: str = _setting(
        "", "model", "Key for that server.", "KEY", secret=True, env="OPENAI_API_KEY")
    openai_api_key_file: str = _setting(
        "", "model", "File that holds that key. It wins over the variable.", "FILE")
    openai_headers: str = _setting(
        "", "model", "More headers for that server, as `Name: value`, one a line.", "TEXT", secret=True)
    openai_headers_file: str = _setting(
        "", "model", "File that holds those headers.", "FILE")
    openai_identity: bool = _setting(
        False, "model", "Tell that server who is asking, in the Relay-* headers.")
    openai_image_urls: bool = _setting(
        False, "model", "Pass on an image's URL, so that any user can have that server fetch an address.")
    instructions: str = _setting(
        "", "model", "The model's system prompt.", "TEXT")
    instructions_file: str = _setting(
        "", "model", "File that holds that prompt.", "FILE")
    context_tokens: int | None = _setting(
        None, "model", "Size of the model's context. Without it, what the server says or refuses.", "N",
        kind=int, least=1)

    log_format: str = _setting(
        "text", "logging", "Logs for people or as JSON Lines.", choices=("text", "json"))
    log_level: str = _setting(
        "info", "logging", "Least severe level to log.", choices=("debug", "info", "warning", "error"))
    # fmt: on

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            value, facts = getattr(self, name), about(name)
            if isinstance(field.default, tuple):
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
            elif facts.no_limit and value in (*facts.no_limit, math.inf):
                object.__setattr__(self, name, math.inf)
            elif facts.kind and value is None:
                pass
            elif facts.no_limit and isinstance(value, str):
                raise ValueError(f"{flag(name)} must be a number or {facts.no_limit[0]}, not {value!r}")
            elif kind_of(name) in (int, float) and not facts.least <= value <= facts.most:
                least = math.ceil(facts.least) if kind_of(name) is int else facts.least
                raise ValueError(f"{flag(name)} must be from {least} to {facts.most:.0f}, not {value}")
            elif facts.choices and value not in facts.choices:
                raise ValueError(f"{flag(name)} must be one of {', '.join(facts.choices)}")
        if not self.prefix or set(self.prefix) & set("{}* "):
            raise ValueError("--prefix must not be empty or hold a brace, a star or a space")
        if self.archive and not _ARCHIVE.fullmatch(self.archive):
            raise ValueError(
                "--archive must be file:///FOLDER, or s3://, gs:// or az:// and BUCKET[/FOLDER], with no "
                "password or query"
            )

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """Settings from the RELAY_* variables; keyword arguments win."""
        found = {name: text for name in FIELDS if (text := os.environ.get(variable(name)))}
        parsed = {name: parse(name, text, variable(name)) for name, text in found.items()}
        return cls(**parsed | overrides)


FIELDS: Mapping[str, dataclasses.Field[Any]] = {field.name: field for field in dataclasses.fields(Settings)}


def about(name: str) -> About:
    facts: About = FIELDS[name].metadata["about"]
    return facts


def kind_of(name: str) -> type:
    return about(name).kind or type(FIELDS[name].default)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return about(name).env or "RELAY_" + name.upper()


def parse(name: str, text: str, source: str) -> Any:
    """A setting's value from its text. `source` is the flag or the variable that a ValueError names."""
    kind, no_limit = kind_of(name), about(name).no_limit
    if text in no_limit:
        return math.inf
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        return text.split() if kind is tuple else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise ValueError(f"{source} must be {' or '.join([wanted, *no_limit[:1]])}, not {text!r}") from None


def read_file(settings: Settings, name: str) -> str:
    """The text of the file that a setting names, without the blank space that editors add."""
    path = getattr(settings, name)
    try:
        return Path(path).read_text("utf-8-sig").strip()
    except OSError as error:
        raise ValueError(f"{flag(name)}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{flag(name)}: {path} is not UTF-8") from None


def secret(settings: Settings, name: str) -> str:
    """A secret given either directly or by its `_file` twin."""
    given: str = getattr(settings, name)
    return given or (read_file(settings, f"{name}_file") if getattr(settings, f"{name}_file") else "")


def data_folder(settings: Settings) -> Path:
    return Path(settings.data_dir or platformdirs.user_data_dir("acp-relay")).expanduser().absolute()

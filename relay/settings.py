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
        "", "redis", "URL of the Redis to use. Without it, the relay uses an embedded Redis in the data "
        "folder.", "URL", secret=True)
    redis_password: str = _setting(
        "", "redis", "Password for Redis, if the URL has none.", "TEXT", secret=True)
    redis_password_file: str = _setting(
        "", "redis", "File that holds the password for Redis. A change to the file needs no restart.", "FILE")
    sentinel_username: str = _setting(
        "", "redis", "User name for the Sentinels themselves, as opposed to the Redis nodes.", "NAME")
    sentinel_password: str = _setting(
        "", "redis", "Password for the Sentinels themselves.", "TEXT", secret=True)
    sentinel_password_file: str = _setting(
        "", "redis", "File that holds the password for the Sentinels.", "FILE")
    redis_timeout: float = _setting(
        5.0, "redis", "How long Redis may stay silent before its connection counts as dead.", "SECONDS")
    min_replicas: int | None = _setting(
        None, "redis", "Refuse a write unless this many Redis replicas have it. By default, a write waits "
        "for every Redis replica that is in sync, and goes ahead if none is. With 0, writes never wait, and "
        "a failover can lose them.", "N", kind=int, least=0)
    prefix: str = _setting(
        "relay", "redis", "First part of the name of every Redis key.", "TEXT")
    data_dir: str = _setting(
        "", "redis", "The data folder, where the embedded Redis keeps its files. By default, acp-relay in "
        "your user's data directory.", "DIR")

    retention: float | None = _setting(
        None, "policy", "Erase a session this long after its last append. A replica stores the value in "
        "Redis for the whole install. Without this setting the stored value stays, which at first is "
        "forever.", "SECONDS|forever", kind=float, no_limit=("forever",))
    max_frames: float | None = _setting(
        None, "policy", "How many of a session's newest frames Redis keeps. Without an archive, older frames "
        "are lost. The value is stored like --retention, and at first is unlimited.", "N|unlimited", kind=int,
        no_limit=("unlimited", "forever"))

    max_frame_bytes: int = _setting(
        16 * MIB, "log", "Maximum size of one frame.", "BYTES")
    max_depth: int = _setting(
        128, "log", "Maximum nesting of objects and arrays in a frame.", "N", least=8, most=500)
    lease: float = _setting(
        15.0, "log", "How long a worker or a Publisher may go without renewing its turn before it counts as "
        "lost.", "SECONDS", most=86400)
    turn_timeout: float = _setting(
        600.0, "log", "How long a writer with no lease, such as a plain HTTP client, may stay silent before "
        "its turn is ended.", "SECONDS")
    cancel_timeout: float = _setting(
        30.0, "log", "How long an agent has to stop after a cancel, before its turn is ended for it.",
        "SECONDS")

    archive: str = _setting(
        "", "archiving", "Bucket or folder for older frames and uploaded files: file://, s3://, gs:// or "
        "az://. With the embedded Redis, the default is the folder archive in the data folder.", "URL")
    archive_after: float = _setting(
        300.0, "archiving", "How long a session must be idle before its frames move to the archive.",
        "SECONDS")

    url: str = _setting(
        "", "client", f"URL of the relay to call. The relay on this machine is {LOCAL_URL}.", "URL")
    token: str = _setting(
        "", "client", "Token or worker key to send to the relay.", "TEXT", secret=True)
    token_file: str = _setting(
        "", "client", "File whose first line is the token. The file is read again when the relay refuses the "
        "token.", "FILE")

    publish_timeout: float | None = _setting(
        None, "publisher", "How long a writer keeps retrying in an outage before it gives frames up. By "
        "default it retries until it is closed.", "SECONDS", kind=float)
    publish_buffer_bytes: int = _setting(
        32 * MIB, "publisher", "Size of a writer's buffer for frames that are not yet stored. The writer "
        "also keeps this much of its stored frames, to send again if a failover loses them.", "BYTES")
    join_text: bool = _setting(
        True, "publisher", "When a writer is busy, join up to 50 ms of a message's tokens into one frame.")

    host: str = _setting(
        "127.0.0.1", "server", "Address to listen on.", "ADDRESS")
    # Kubernetes fills RELAY_PORT and RELAY_METRICS_PORT for Services of those names.
    port: int = _setting(
        8750, "server", "Port to listen on. With 0, a free port is picked.", "PORT", env="RELAY_LISTEN_PORT",
        least=0, most=65535)
    metrics_port: int = _setting(
        0, "server", "Serve /metrics on this port only. With 0, a replica serves /metrics on its main port, "
        "and a worker serves no metrics.", "PORT", env="RELAY_METRICS_LISTEN_PORT", least=0, most=65535)
    heartbeat: float = _setting(
        15.0, "server", "Time between the heartbeats that keep a stream's connection open.", "SECONDS")
    queue_timeout: float = _setting(
        60.0, "server", "How long a prompt waits for a worker before its turn ends as no_worker.", "SECONDS")
    pool: tuple[str, ...] = _setting(
        (), "server", "Declare a pool, so that it takes chats even while it has no worker. SECONDS replaces "
        "--queue-timeout for this pool.", "NAME[=SECONDS]")
    import_from_clients: tuple[str, ...] = _setting(
        (), "server", "Let a client begin a new chat in this pool with earlier messages. The agent then sees "
        "a history that the client has written.", "POOL")
    drain_delay: float = _setting(
        2.0, "server", "How long a replica keeps serving after SIGTERM, while /readyz tells the load "
        "balancer that it is stopping.", "SECONDS", least=0)
    drain_seconds: float = _setting(
        10.0, "server", "After that delay, the time over which the replica closes its streams.", "SECONDS",
        least=0)
    viewer: bool = _setting(
        True, "server", "Serve the viewer at /.")
    audit: bool = _setting(
        True, "server", "Log an audit record: a JSON line for each caller's action, and for each turn that "
        "ends.")
    audit_titles: bool = _setting(
        False, "server", "Put the titles of approved tool calls in the audit record. A title can quote a "
        "command, with any secrets in that command.")

    webhook: str = _setting(
        "", "webhooks", "URL to which the relay posts events, such as the end of a turn.", "URL", secret=True)
    webhook_secret: tuple[str, ...] = _setting(
        (), "webhooks", "Secret for signing webhooks: whsec_ followed by the base64 of 24 bytes or more. If "
        "you give several, each adds a signature.", "TEXT", secret=True)
    webhook_secret_file: str = _setting(
        "", "webhooks", "File of webhook secrets, one on each line. A change to the file needs no restart.",
        "FILE")
    webhook_timeout: float = _setting(
        15.0, "webhooks", "How long the receiver has to answer a webhook.", "SECONDS", most=300)
    max_webhook_requests: int = _setting(
        32, "webhooks", "Maximum number of requests that one replica has open to the receiver.", "N",
        most=1000)
    max_webhook_backlog: int | None = _setting(
        None, "webhooks", "Maximum number of webhooks that wait in Redis. Beyond that, the oldest are "
        "dropped. The default is about as many as fill a tenth of Redis's maxmemory, up to a million.", "N",
        kind=int)

    allow_anonymous: bool = _setting(
        False, "access", "Let a relay with no credentials serve other machines. Anyone who can reach the "
        "relay can then read and change every session.")
    cors_origin: tuple[str, ...] = _setting(
        (), "access", "Origin of a web page that may call the relay, such as https://app.example.com, or * "
        "for any.", "ORIGIN")
    jwks_url: str = _setting(
        "", "access", "URL at which your identity provider publishes the public keys for its tokens.", "URL")
    access_keys: str = _setting(
        "", "access", "JSON file with a list of access keys for the DataWorks API.", "FILE")
    worker_keys: str = _setting(
        "", "access", "Folder of workers' keys. It has a file for each pool, named after the pool, with one "
        "key on each line. A change to the folder needs no restart.", "DIR")

    jwt_secret: tuple[str, ...] = _setting(
        (), "tokens", "Shared secret for HS256 tokens, of 32 bytes or more. If you give several, the first "
        "signs new tokens, and all are accepted.", "TEXT", secret=True)
    jwt_secret_file: str = _setting(
        "", "tokens", "File of shared secrets for tokens, one on each line.", "FILE")
    jwt_issuer: str = _setting(
        "", "tokens", "Accept only tokens whose iss claim has this value.", "TEXT")
    jwt_audience: str = _setting(
        "", "tokens", "Accept only tokens whose aud claim names this value.", "TEXT")
    jwt_scope_claim: tuple[str, ...] = _setting(
        (), "claims", "Read a token's scopes from this claim, in place of the claim scope.", "NAME")
    jwt_scope_prefix: str = _setting(
        "", "claims", "Count only the scopes that begin with this text, and remove the text from them.",
        "TEXT")
    jwt_default_scope: tuple[str, ...] = _setting(
        (), "claims", "Give this scope, such as read or prompt, to a token that has none of the relay's "
        "scopes.", "SCOPE")
    jwt_sessions_claim: str = _setting(
        "sessions", "claims", "Read the list of sessions that a token may use from this claim.", "NAME")
    jwt_sessions: str = _setting(
        "", "claims", "The sessions that a token may use if it lacks the sessions claim, as a template such "
        "as {sub}:*.", "TEMPLATE")
    jwt_pass_claim: tuple[str, ...] = _setting(
        (), "claims", "Pass this claim of the user's token to the endpoint or the Python function that "
        "answers the user's prompt.", "NAME")

    max_body_bytes: int = _setting(
        32 * MIB, "limits", "Maximum size of a request's body.", "BYTES")
    max_file_bytes: int = _setting(
        50 * MIB, "limits", "Maximum size of an uploaded file. All files of one prompt together may have "
        "twice this size.", "BYTES")
    max_session_file_bytes: int = _setting(
        1024 * MIB, "limits", "Maximum total size of one session's files.", "BYTES")
    max_batch_frames: int = _setting(
        10_000, "limits", "Maximum number of frames in one request.", "N")
    max_header_bytes: int = _setting(
        32 * KIB, "limits", "Maximum size of a request's first line and headers together.", "BYTES")
    header_timeout: float = _setting(
        10.0, "limits", "How long a client has to send a request's headers.", "SECONDS")
    body_timeout: float = _setting(
        60.0, "limits", "How long a client has to send a request's body.", "SECONDS")
    max_streams: int = _setting(
        20_000, "limits", "Maximum number of open streams on one replica.", "N")
    max_streams_per_subject: int = _setting(
        200, "limits", "Maximum number of open streams on one replica for one subject, which is a token's "
        "sub claim.", "N")
    stall_timeout: float = _setting(
        60.0, "limits", "How long a reader may accept no data before the relay closes its connection.",
        "SECONDS")
    max_buffered_bytes: int = _setting(
        128 * MIB, "limits", "Memory that a replica may use for request bodies. It may use as much again for "
        "output that readers have not yet accepted.", "BYTES")
    max_prompts_per_minute: int = _setting(
        60, "limits", "Maximum number of prompts from one subject in a minute, counted across all replicas.",
        "N")
    max_turns_per_subject: int = _setting(
        0, "limits", "Maximum number of sessions in which one subject has turns at the same time, counted "
        "across all replicas. 0 means no limit.", "N", least=0)

    max_turns: int = _setting(
        8, "worker", "Maximum number of turns that one worker runs at the same time.", "N")
    max_waiting_turns: int = _setting(
        1000, "worker", "Maximum number of turns that one worker holds while they wait for a person. These "
        "do not count toward --max-turns.", "N", least=0)
    max_agents: int = _setting(
        32, "worker", "Maximum number of stdio agent processes that one worker keeps.", "N")
    idle_timeout: float = _setting(
        900.0, "worker", "How long a session may be idle before the worker stops its stdio agent's process.",
        "SECONDS")
    max_turn_seconds: float = _setting(
        7200.0, "worker", "How long a turn may run before it ends as turn_timeout. The time for which it is "
        "suspended does not count.", "SECONDS")
    permission_timeout: float = _setting(
        1800.0, "worker", "How long a person has to answer the agent's request for permission or input.",
        "SECONDS")
    retries: int | None = _setting(
        None, "worker", "How many times another worker may take over a turn whose worker was lost. The work "
        "that was running then runs again. The default is 2 with --openai, and otherwise 0.", "N", kind=int,
        least=0, most=100)
    worker_drain_seconds: float | None = _setting(
        None, "worker", "How long a worker lets its running turns go on after SIGTERM. By default, for as "
        "long as a turn may run.", "SECONDS", kind=float, least=0)
    work_dir: str = _setting(
        "", "worker", "Folder in which each session of a stdio agent gets its own folder. By default, work "
        "in the data folder.", "DIR")
    mcp_servers: str = _setting(
        "", "worker", "JSON file with a list of MCP servers, in ACP's form, which every session of a stdio "
        "agent gets.", "FILE")
    acp_version: int = _setting(
        1, "worker", "ACP version to ask a stdio agent for. Version 2 is a preview.", "N", least=1, most=2)
    auth_method: str = _setting(
        "", "worker", "Sign-in method to choose if a stdio agent wants to sign in and offers several "
        "methods.", "ID")
    config: tuple[str, ...] = _setting(
        (), "worker", "Default value for one of the agent's options, such as model=NAME. A session may "
        "choose another value.", "ID=VALUE")
    allow_config: tuple[str, ...] = _setting(
        (), "worker", "Let clients set this option of the agent, or set it to this one value. By default, "
        "clients may choose only the model and the thought level.", "ID[=VALUE]")
    approve: tuple[str, ...] = _setting(
        (), "worker", "Approve a stdio agent's tool calls of this kind, such as read, without asking a "
        "person. Give all for every kind.", "KIND")
    setup: str = _setting(
        "", "worker", "Shell command that prepares a session's new folder before its agent starts. The "
        "command runs outside the sandbox, with the session's HOME.", "COMMAND")
    setup_timeout: float = _setting(
        300.0, "worker", "How long the --setup command may take.", "SECONDS")
    remove_folders: bool = _setting(
        True, "worker", "Remove a session's folder and home when the session is deleted or expires.")
    sandbox: bool = _setting(
        True, "worker", "Confine each stdio agent to its session's folder and a home of its own. This needs "
        "Linux.")
    share: tuple[str, ...] = _setting(
        (), "worker", "File or folder that every sandboxed agent may read and write.", "PATH")
    share_read_only: tuple[str, ...] = _setting(
        (), "worker", "File or folder that every sandboxed agent may read, such as one in the worker's home.",
        "PATH")
    ag_ui: str = _setting(
        "", "worker", "Use the AG-UI endpoint at this URL as the agent.", "URL", secret=True)
    ag_ui_headers: str = _setting(
        "", "worker", "Headers to send to the AG-UI endpoint, as `Name: value`, one on each line.", "TEXT",
        secret=True)
    ag_ui_headers_file: str = _setting(
        "", "worker", "File that holds the headers for the AG-UI endpoint.", "FILE")
    ai_sdk: str = _setting(
        "", "worker", "Use the AI SDK route at this URL as the agent.", "URL", secret=True)
    ai_sdk_headers: str = _setting(
        "", "worker", "Headers to send to the AI SDK route, as `Name: value`, one on each line.", "TEXT",
        secret=True)
    ai_sdk_headers_file: str = _setting(
        "", "worker", "File that holds the headers for the AI SDK route.", "FILE")
    history_turns: int | None = _setting(
        None, "worker", "Maximum number of earlier turns that an endpoint or a model is sent with each "
        "prompt. By default there is no such limit.", "N", kind=int, least=0)

    openai: str = _setting(
        "", "model", "Use the models of the Chat Completions server at this base URL as the agent.", "URL",
        secret=True)
    openai_api_key: str = _setting(
        "", "model", "API key for the model's server.", "KEY", secret=True, env="OPENAI_API_KEY")
    openai_api_key_file: str = _setting(
        "", "model", "File that holds the API key. The file wins over OPENAI_API_KEY.", "FILE")
    openai_headers: str = _setting(
        "", "model", "Further headers to send to the model's server, as `Name: value`, one on each line.",
        "TEXT", secret=True)
    openai_headers_file: str = _setting(
        "", "model", "File that holds the further headers for the model's server.", "FILE")
    openai_identity: bool = _setting(
        False, "model", "Tell the model's server which user and session each request is for, in the Relay-* "
        "headers.")
    openai_image_urls: bool = _setting(
        False, "model", "Pass the URLs of images in prompts on to the model's server. Any user can then make "
        "that server fetch an address.")
    instructions: str = _setting(
        "", "model", "System prompt for the model.", "TEXT")
    instructions_file: str = _setting(
        "", "model", "File that holds the system prompt for the model.", "FILE")
    context_tokens: int | None = _setting(
        None, "model", "Size of the model's context window, in tokens. By default, the worker learns the "
        "size from what the server reports or refuses.", "N", kind=int, least=1)

    log_format: str = _setting(
        "text", "logging", "Write logs as text for people, or as JSON Lines.", choices=("text", "json"))
    log_level: str = _setting(
        "info", "logging", "Log only messages of this level and above.",
        choices=("debug", "info", "warning", "error"))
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

"""What people use in the relay's place. `scripts/install.sh bench` installs them. Neither joins text."""

import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

from benchmarks.whole_chats.backends import Backend
from tests.harness.processes import accepts, flags, free_port
from tests.harness.tools import ROOT, TOOLS

_HERE = Path(__file__).parent
_NOBODY = 65534


def _installed(path):
    if not (TOOLS / path).exists():
        raise SystemExit(f"{TOOLS / path} is missing: run scripts/install.sh bench")
    return TOOLS / path


class ResumableStream(Backend):
    """It checks no token, and keeps a turn only in its process's memory while the turn runs."""

    name = "resumable-stream"
    jit_rounds = 8

    def start(self):
        store, port = self.redis(), free_port()
        self.url = f"http://127.0.0.1:{port}/api/chat"
        node, packages = _installed("node22/bin/node"), _installed("resumable-stream")
        command = [node, _HERE / "resumable_stream.mjs", port, packages]
        server = self.process(command, env={"REDIS_URL": store.url, "DEBUG": ""})
        server.wait_for(lambda: accepts(port), "resumable-stream's server to start")
        return {"server": server, "Redis": store}


class Aegra(Backend):
    """With Postgres and Redis, as its own Compose file has it. It checks no token and keeps no metrics.

    Its page sends only the new message, and asks for nothing but the tokens.
    """

    name = "Aegra"
    first_token = b'"AIMessageChunk"'
    has_redis = True

    def start(self):
        postgres, database_url = self._start_postgres()
        parts, port = {"Postgres": postgres}, free_port()
        self.url = f"http://127.0.0.1:{port}"
        config = self.folder() / "aegra.json"
        config.write_text(json.dumps({"graphs": {"chat": f"{_HERE / 'aegra_graph.py'}:graph"}}))
        env = {"AEGRA_CONFIG": str(config), "DATABASE_URL": database_url, "PYTHONPATH": str(ROOT)}
        env |= {"ENV_MODE": "PRODUCTION", "LOG_LEVEL": "WARNING", "REDIS_BROKER_ENABLED": str(self.has_redis)}
        env |= {"OTEL_TARGETS": "", "OTEL_SDK_DISABLED": "true"}
        env |= {f"{a}_{b}": "false" for a in ("LANGSMITH", "LANGCHAIN") for b in ("TRACING", "TRACING_V2")}
        if self.has_redis:
            parts["Redis"] = self.redis()
            env["REDIS_URL"] = parts["Redis"].url
        # `aegra serve` runs this app too. The options are those of the plain route.
        options = flags(host="127.0.0.1", port=port, loop="uvloop", http="httptools", no_access_log=True)
        command = [_installed("aegra/bin/python"), "-m", "uvicorn", "aegra_api.main:app", *options]
        server = self.process(command, env=env)
        server.wait_for(lambda: accepts(port), "Aegra to start")
        return {"server": server, **parts}

    def _start_postgres(self):
        """It does not wait for the disk, since no Redis here does."""
        prefix, folder, port, as_user = _installed("postgres"), self.folder(), free_port(), []
        if os.getuid() == 0:
            # Postgres must run as another user, who cannot read root's home. Its programs have their own
            # path compiled in, so micromamba installs them again from its cache.
            prefix = folder / "programs"
            options = flags(yes=True, quiet=True, offline=True, prefix=prefix, channel="conda-forge")
            subprocess.run(["micromamba", "create", *options, "postgresql", "pgvector"], check=True)
            os.chown(folder, _NOBODY, _NOBODY)
            as_user = ["setpriv", *flags(reuid=_NOBODY, regid=_NOBODY, clear_groups=True)]
        data = folder / "data"
        options = flags(pgdata=data, username="aegra", auth="trust", encoding="UTF8", no_sync=True)
        subprocess.run(
            [*as_user, prefix / "bin/initdb", "--no-locale", *options],
            stdout=subprocess.DEVNULL,
            cwd=folder,
            check=True,
        )
        options = ["-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "--fsync=off"]
        postgres = self.process([*as_user, prefix / "bin/postgres", *options])
        self.callback(postgres.stop, signal.SIGQUIT)  # A killed Postgres would leave its children behind.
        postgres.wait_for(lambda: "ready to accept connections" in postgres.output(), "Postgres to start")
        return postgres, f"postgresql://aegra@127.0.0.1:{port}/postgres"

    def new_chat_id(self):
        return str(uuid.uuid4())

    async def request(self, http, chat):
        message = {"role": "user", "content": chat.messages[-1]["parts"][0]["text"]}
        run = {"assistant_id": "chat", "input": {"messages": [message]}}
        run |= {"stream_mode": ["messages-tuple"], "on_disconnect": "continue"}
        return f"{self.url}/threads/{chat.id}/runs/stream", json.dumps(run).encode()

    def text_in(self, body):
        chunks = (json.loads(line[6:])[0] for line in body.split(b"\n") if line.startswith(b"data: ["))
        return "".join(chunk["content"] for chunk in chunks)


class AegraWithoutRedis(Aegra):
    """Its cheapest form: a single process, whose running turns and their tokens end with it."""

    name = "Aegra, no Redis"
    has_redis = False

"""The Dockerfiles and the Compose file, as far as they can be tested without a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from relay.protocol.work import POLL_HEARTBEAT_SECONDS
from relay.settings import Settings
from tests.harness.archiving import turn, wait_until_moved
from tests.harness.balancers import BALANCERS, start_balancer
from tests.harness.buckets import minio_is_ready
from tests.harness.credentials import SECRET, token
from tests.harness.disks import files_with
from tests.harness.draining import seconds_to_stop
from tests.harness.kubernetes import EXAMPLES
from tests.harness.processes import RELAY, accepts, clean_env, flags, free_port
from tests.harness.streams import append, chunk, parse, read, texts_of
from tests.harness.talking import ACP_AGENT, Chat, choose
from tests.harness.tools import ROOT, need, redis_server
from tests.harness.waiting import wait_until

DEPLOY = ROOT / "deploy"
KEYS = DEPLOY / "secrets/worker-keys"


def install_steps(dockerfile):
    """The instructions of the build stage, from its working folder on."""
    return (DEPLOY / dockerfile).read_text().split("WORKDIR /src\n")[1].split("\n\n")[0].splitlines()


@pytest.mark.slow
def test_dockerfile_steps_install_a_relay_that_serves_a_frame(stack, redis, session):
    source, prefix = stack.folder(), stack.folder() / "relay"
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    # Compiling every module would take most of the time.
    env = clean_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", PIP_COMPILE="false")
    for step in install_steps("Dockerfile"):
        verb, rest = step.split(" ", 1)
        if verb == "COPY":
            for name in rest.split()[:-1]:
                assert name in allowed
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
        else:
            assert verb == "RUN"
            subprocess.run(
                rest.replace("/opt/relay", str(prefix)), shell=True, check=True, cwd=source, env=env
            )
    shutil.rmtree(source)  # as in the image, only the environment is left

    port = free_port()
    relay = stack.process([prefix / "bin/relay", "serve", *flags(port=port, redis=redis.url)])
    relay.wait_for(lambda: accepts(port))
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        relay.wait_for(lambda: http.get("/readyz").is_success)
        http.post(f"/v1/sessions/{session}/frames", json=chunk("packed")).raise_for_status()
        assert texts_of(parse(http.get(f"/v1/sessions/{session}/events?until=now").content)) == ["packed"]
        assert http.get("/openapi.json").is_success


def test_node_agent_image_installs_relay_likewise_and_runs_the_example_pool():
    assert install_steps("node-agent.Dockerfile") == install_steps("Dockerfile")
    [pool] = yaml.safe_load((EXAMPLES / "workers.yaml").read_text())["workers"]
    assert f"CMD {json.dumps(pool['command'])}" in (DEPLOY / "node-agent.Dockerfile").read_text()


def compose_config(env_file, *files, profile=None):
    command = [
        need("docker-compose"),
        *flags(file=files, profile=profile),
        "--env-file",
        env_file,
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(command, cwd=DEPLOY, capture_output=True, text=True, env={"PATH": os.defpath})


def test_compose_needs_its_secrets_and_is_accepted_with_them(tmp_path):
    (tmp_path / ".env").touch()
    assert "set it in deploy/.env" in compose_config(tmp_path / ".env").stderr

    [making] = re.findall(r"^\(umask.*> \.env\)$", (ROOT / "docs/how-to/deploy.md").read_text(), re.MULTILINE)
    need("openssl")
    subprocess.run(making, shell=True, check=True, cwd=tmp_path)
    done = compose_config(tmp_path / ".env")
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert services.keys() == {
        "redis",
        "redis-rewrite",
        "relay-1",
        "relay-2",
        "haproxy",
        "prometheus",
        "grafana",
    }
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounts = [mount for mount in service.get("volumes", []) if mount["type"] == "bind"]
        assert all(Path(mount["source"]).is_file() or Path(mount["source"]) == KEYS for mount in mounts)
    assert KEYS.is_dir()


def compose_services(folder, *files, **variables):
    names = ("REDIS_PASSWORD", "RELAY_JWT_SECRET", "GRAFANA_PASSWORD", "MINIO_PASSWORD")
    variables = dict.fromkeys(names, "made-up-secret") | variables
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    done = compose_config(folder / ".env", *files, profile="worker")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_compose_always_has_an_archive_that_its_replicas_share(stack, tmp_path):
    services, inside = compose_services(tmp_path), "/var/lib/relay/archive"
    for name in ("relay-1", "relay-2"):
        assert services[name]["environment"]["RELAY_ARCHIVE"] == f"file://{inside}"
        assert {each["target"]: each["source"] for each in services[name]["volumes"]}[inside] == "archive"
    assert f"install -d -o 10001 -g 10001 {inside}\nUSER 10001" in (DEPLOY / "Dockerfile").read_text()

    env = services["relay-1"]["environment"]
    env = {
        name: env[name].replace(inside, str(stack.folder())) for name in ("RELAY_ARCHIVE", "RELAY_RETENTION")
    }
    relay = stack.relay(redis := stack.redis(), env=env, archive_after=0.1)
    append(relay, "s", *turn("kept"))
    wait_until_moved(redis, "s")
    assert texts_of(read(relay, "s")) == ["kept"]


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.archive.yaml"]], ids=len)
def test_compose_has_a_retention_only_if_it_is_given_one_and_only_on_replicas(tmp_path, files):
    assert compose_services(tmp_path, *files)["relay-1"]["environment"]["RELAY_RETENTION"] == ""
    services = compose_services(tmp_path, *files, RELAY_RETENTION=60)
    replica, worker = services["relay-1"]["environment"], services["worker"]["environment"]
    assert replica["RELAY_RETENTION"] == "60"
    assert not worker.keys() & {"RELAY_RETENTION", "RELAY_MAX_FRAMES", "RELAY_JWT_SECRET"}


def test_composes_worker_has_no_credential_volume_or_network_of_a_store(tmp_path):
    services = compose_services(tmp_path, "compose.yaml", "compose.archive.yaml")
    worker = services.pop("worker")
    assert not re.findall("redis|archive|minio|made-up-secret", json.dumps(worker["environment"]).lower())
    assert [each["source"] for each in worker["volumes"]] == ["work", str(KEYS / "example")]
    assert [name for name, each in services.items() if each["networks"].keys() & worker["networks"]] == [
        "haproxy"
    ]


@pytest.mark.parametrize("kind", BALANCERS)
async def test_composes_worker_answers_a_prompt_through_a_shipped_proxy(stack, redis, tmp_path, kind):
    silence = re.search(
        r"(timeout server|proxy_read_timeout) (\d+)s", (DEPLOY / BALANCERS[kind].file).read_text()
    )
    assert int(silence[2]) > POLL_HEARTBEAT_SECONDS
    services = compose_services(tmp_path)
    (tmp_path / "secrets/worker-keys").mkdir(parents=True)
    [making] = re.findall(r"^chmod 700 secrets.*", (ROOT / "docs/how-to/deploy.md").read_text(), re.MULTILINE)
    subprocess.run(making, shell=True, check=True, cwd=tmp_path)

    def env_of(name):
        """With each mount's path in place of its target."""
        mounts = {
            each["target"]: each["source"].removeprefix(f"{DEPLOY}/") for each in services[name]["volumes"]
        }
        env = services[name]["environment"]
        return env | {key: str(tmp_path / mounts[value]) for key, value in env.items() if value in mounts}

    keys = {"RELAY_WORKER_KEYS": env_of("relay-1")["RELAY_WORKER_KEYS"]}
    replicas = [stack.relay(redis, env=keys, jwt_secret=SECRET) for _ in range(2)]
    balancer, port, env = start_balancer(stack, kind, replicas), str(free_port()), env_of("worker")
    health = services["worker"]["healthcheck"]["test"][-1].replace(env["RELAY_METRICS_LISTEN_PORT"], port)
    env["RELAY_URL"] = env["RELAY_URL"].replace("haproxy:8750", f"127.0.0.1:{balancer.port}")
    env |= {"RELAY_METRICS_LISTEN_PORT": port, "HOME": str(stack.folder())}
    worker = stack.process([*RELAY, "worker", "--agent", "example", "--", *ACP_AGENT], env=env)
    worker.wait_for(lambda: "Taking prompts" in worker.output())
    subprocess.run([sys.executable, "-c", health], check=True, env={})

    chat = await Chat.create(balancer, "example", token(scope="read prompt"))
    await chat.prompt("ask")
    question = await chat.question()
    replicas[0].kill()
    await chat.through(replicas[1]).must("reply", id=question["id"], result=choose("yes"))
    assert (await chat.finish())[1] == "end_turn"
    assert worker.stop() == 0


@pytest.mark.parametrize("longest", [None, 86400])
def test_compose_does_not_kill_a_worker_before_it_has_drained_and_stopped(tmp_path, longest):
    worker = compose_services(tmp_path, MAX_TURN_SECONDS=longest or "")["worker"]
    longest = longest or Settings().max_turn_seconds
    assert float(worker["environment"]["RELAY_MAX_TURN_SECONDS"]) == longest
    parts = re.findall(r"(\d+)([hms])", worker["stop_grace_period"])
    grace = sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in parts)
    assert 0 <= grace - seconds_to_stop(max_turn_seconds=longest) < 30


def start_composes_rewriter(stack, folder, redis):
    service = compose_services(folder)["redis-rewrite"]
    mounts = {each["target"]: each["source"] for each in service["volumes"]}
    assert mounts[service["working_dir"]] == "redis"
    words = [(mounts | {"redis": "127.0.0.1"}).get(word, word) for word in service["entrypoint"]]
    (folder / "redis-cli").symlink_to(redis_server().removesuffix("-server") + "-cli")
    env = {"PATH": f"{folder}:{os.defpath}", "REWRITE_SECONDS": "0.3", "RETRY_SECONDS": "0.1"}
    return stack.process([*words, "-p", redis.port], env=service["environment"] | env, cwd=redis.folder)


def test_a_deleted_text_leaves_the_files_of_composes_redis_even_after_a_restart(stack, tmp_path):
    redis = stack.redis(requirepass="made-up-secret", appendonly="yes", appendfsync="always")
    redis.client.mset({"gone": "my diagnosis", "kept": "my recipe"})
    redis.client.delete("gone")
    redis.kill()
    rewriter = start_composes_rewriter(stack, tmp_path, redis)
    rewriter.wait_for(lambda: "Connection refused" in rewriter.output())
    assert files_with(redis.folder, "my diagnosis")
    redis.start()
    wait_until(lambda: not files_with(redis.folder, "my diagnosis"))
    assert files_with(redis.folder, "my recipe") and not (redis.folder / "dump.rdb").exists()


def test_no_rewrite_undoes_a_restore_that_has_turned_the_append_only_file_off(stack, tmp_path):
    redis = stack.redis(requirepass="made-up-secret", appendonly="no")
    start_composes_rewriter(stack, tmp_path, redis)
    connections = redis.client.info()["total_connections_received"]
    wait_until(lambda: redis.client.info()["total_connections_received"] >= connections + 3)
    assert "cmdstat_bgrewriteaof" not in redis.client.info("commandstats")


def test_composes_archive_works_with_its_minio(stack, tmp_path):
    services = compose_services(tmp_path, "compose.yaml", "compose.archive.yaml")
    address = f"127.0.0.1:{(port := free_port())}"
    minio, env = services["minio"], services["relay-1"]["environment"]
    assert env == services["relay-2"]["environment"] and "RELAY_REDIS" in env and "ports" not in minio

    path = {"PATH": f"{Path(need('minio')).parent}:{os.defpath}", "HOME": str(tmp_path)}
    stack.process(
        [word.replace(":9000", address) for word in minio["entrypoint"]], env=minio["environment"] | path
    ).wait_for(lambda: minio_is_ready(port))  # Until it is, a relay with an empty Redis answers 503.
    env = {name: value.replace("minio:9000", address) for name, value in env.items() if "ARCHIVE" in name}
    relay = stack.relay(redis := stack.redis(), env=env, archive_after=0.1)
    append(relay, "s", *turn("kept"))
    wait_until_moved(redis, "s")
    assert texts_of(read(relay, "s")) == ["kept"]

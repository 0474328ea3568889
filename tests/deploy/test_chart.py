"""The Helm chart: what it renders, what it refuses, and what a real API server makes of it."""

import json
import re
import runpy
import tomllib
from ipaddress import ip_address, ip_network

import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObjectSpec

from relay.settings import Settings
from relay.store.redis.keys import FORMAT
from tests.harness.draining import seconds_to_stop
from tests.harness.kubernetes import CHART, EXAMPLES, Cluster, render, run, template
from tests.harness.processes import Stack
from tests.harness.tools import ROOT
from tests.harness.waiting import wait_until

EACH_EXAMPLE = pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
ROUTE = {"url": "http://app:3000/api/chat"}
POOL = {"name": "coder", "image": {"repository": "coder"}, "command": ["agent"]}
SCALING = {"prometheusUrl": "http://prometheus:9090", "maxReplicas": 5}
STORED, ACCOUNT = {"persistence": {"storage": "1Gi"}}, {"serviceAccountName": "shared"}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def env_of(workload):
    return {each["name"]: each.get("value") for each in pod_of(workload)["containers"][0]["env"]}


def fields(**properties):
    return {"type": "object", "properties": properties}


def list_of(**properties):
    return {"type": "array", "items": fields(**properties)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
LABELS = {"type": "object", "additionalProperties": TEXT}


def structural(schema, definitions):
    """Pydantic's schema of a generated model, back in the form of the definition that it was made from."""
    if "$ref" in schema:
        return structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return structural(schema["anyOf"][0], definitions)
    kept = {name: schema[name] for name in ("type", "required", "enum") if name in schema}
    kept |= {n: structural(schema[n], definitions) for n in ("items", "additionalProperties") if n in schema}
    members = {name: structural(each, definitions) for name, each in schema.get("properties", {}).items()}
    return kept | ({"properties": members} if members else {})


KEDA = ScaledObjectSpec.model_json_schema()
# But for KEDA's, these are not the upstream definitions, but the part of each that the chart uses.
CUSTOM_KINDS = {
    ("keda.sh", "ScaledObject"): structural(KEDA, KEDA["$defs"]),
    ("gateway.networking.k8s.io", "HTTPRoute"): fields(
        parentRefs=list_of(name=TEXT, namespace=TEXT, sectionName=TEXT),
        hostnames={"type": "array", "items": TEXT},
        rules=list_of(backendRefs=list_of(name=TEXT, port=NUMBER), timeouts=fields(request=TEXT)),
    ),
    ("monitoring.coreos.com", "ServiceMonitor"): fields(
        selector=fields(matchLabels=LABELS), endpoints=list_of(port=TEXT, interval=TEXT)
    ),
    ("monitoring.coreos.com", "PrometheusRule"): fields(
        groups=list_of(
            name=TEXT,
            rules=list_of(alert=TEXT, expr=TEXT, labels=LABELS, annotations=LABELS, **{"for": TEXT}),
        )
    ),
}


@pytest.fixture(scope="module")
def cluster():
    with Stack() as stack:
        cluster = Cluster(stack)
        for (group, kind), spec in CUSTOM_KINDS.items():
            plural, version = kind.lower() + "s", "v1alpha1" if group == "keda.sh" else "v1"
            schema = {"openAPIV3Schema": fields(spec=spec)}
            approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
            definition = {
                "metadata": {"name": f"{plural}.{group}", "annotations": approval},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
                },
            }
            definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            cluster.api.post(definitions, json=definition).raise_for_status()
            wait_until(lambda path=f"/apis/{group}/{version}", p=plural: p in cluster.api.get(path).text)
        yield cluster


def dry_run(cluster, *words, **options):
    namespace = cluster.restricted_namespace()
    manifests = template("--namespace", namespace, *words, **options).stdout
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return cluster.run("kubectl", "apply", *strictly, "-f", "-", stdin=manifests, check=False)


def test_defaults_pass_a_strict_dry_run_even_under_the_longest_name(cluster):
    done = dry_run(cluster, release="r" * 53, values={"workers": [POOL]})
    assert done.returncode == 0, done.stderr


@EACH_EXAMPLE
def test_example_passes_a_strict_dry_run(cluster, example):
    done = dry_run(cluster, "--values", example)
    assert done.returncode == 0, done.stderr


def test_values_in_the_manual_pass_a_strict_dry_run(cluster):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/deploy.md").read_text(), re.DOTALL)
    no_user_ids = ("--set", "podSecurityContext=null,redis.bundled.podSecurityContext=null")
    done = dry_run(cluster, *no_user_ids, values=yaml.safe_load("".join(blocks)))
    assert done.returncode == 0 and "relay-worker-coder" in done.stdout, done.stderr


def test_the_dry_run_does_catch_a_privileged_pod_and_an_unknown_field(cluster):
    privileged = dry_run(cluster, values={"securityContext": {"allowPrivilegeEscalation": True}})
    assert privileged.returncode and "violate PodSecurity" in privileged.stderr
    misspelt = dry_run(cluster, values={"livenessProbe": {"periodSecond": 1}})
    assert misspelt.returncode and "periodSecond" in misspelt.stderr


def test_a_scaled_pool_has_no_replicas_and_prompts_that_outlast_its_start(cluster):
    more = {
        "authenticationRef": {"name": "prometheus"},
        "metadata": {"authModes": "bearer"},
        "cooldownSeconds": 0,
    }
    scaled = POOL | {"autoscaling": SCALING | more, "settings": {"max-turns": 3, "worker-drain-seconds": 900}}
    values = {"workers": [scaled, POOL | {"name": "fixed"}], "serviceMonitor": {"enabled": True}}
    done, objects = dry_run(cluster, values=values), render(values=values)
    assert done.returncode == 0 and "scaledobject" in done.stdout, done.stderr
    workers, spec = (
        objects["Deployment/relay-worker-coder"],
        objects["ScaledObject/relay-worker-coder"]["spec"],
    )
    assert ("replicas" in workers["spec"], objects["Deployment/relay-worker-fixed"]["spec"]["replicas"]) == (
        False,
        1,
    )
    assert (
        spec["minReplicaCount"],
        spec["cooldownPeriod"],
        spec["triggers"][0]["metadata"]["threshold"],
    ) == (0, 0, "3")
    assert spec["scaleTargetRef"]["name"] == workers["metadata"]["name"]
    assert pod_of(workers)["terminationGracePeriodSeconds"] > 900
    assert env_of(objects["Deployment/relay"])["RELAY_POOL"] == "coder=600"
    misspelt = json.dumps(objects["ScaledObject/relay-worker-coder"]).replace(
        "pollingInterval", "pollInterval"
    )
    refused = cluster.run("kubectl", "apply", "--dry-run=server", "-f", "-", stdin=misspelt, check=False)
    assert "pollInterval" in refused.stderr


@EACH_EXAMPLE
def test_an_examples_output_is_always_the_same(example):
    assert template("--values", example).stdout == template("--values", example).stdout


def test_the_default_output_is_always_the_same_and_holds_no_secret():
    assert template().stdout == template().stdout
    assert not [name for name in render() if name.startswith("Secret/")]


def test_the_chart_asks_where_old_sessions_go():
    refused = run("helm", "template", "relay", CHART, check=False)
    assert refused.returncode
    assert all(word in refused.stderr for word in ("archive.url", "settings.retention", "forever"))
    archived = render("--values", EXAMPLES / "archive.yaml")
    assert "RELAY_RETENTION" not in env_of(archived["Deployment/relay"])
    for retention in ("forever", 86400):
        objects = render(values={"settings": {"retention": retention}})
        assert env_of(objects["Deployment/relay"])["RELAY_RETENTION"] == str(retention)


def test_without_its_job_the_chart_needs_no_role_and_no_pod_waits(cluster):
    named = {"existingSecret": "mine"}
    values = {"prepare": {"enabled": False}, "auth": {"jwtSecret": named}, "redis": {"password": named}}
    assert "keys.existingSecret" in template(values=values | {"workers": [POOL]}, check=False).stderr
    values["workers"] = [POOL | {"keys": named}]
    assert dry_run(cluster, values=values).returncode == 0
    assert "prepare" not in json.dumps(render(values=values))


def test_an_ingress_passes_the_largest_file():
    annotations = render("--values", EXAMPLES / "ingress.yaml")["Ingress/relay"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/proxy-body-size"] == str(50 * 1024 * 1024)


def test_an_ingress_keeps_tokens_out_of_the_controllers_access_log():
    annotations = render("--values", EXAMPLES / "ingress.yaml")["Ingress/relay"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/enable-access-log"] == "false"


def test_package_image_and_chart_share_one_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert chart["annotations"]["acp-relay/storage-format"] == str(FORMAT)
    assert pod_of(render()["Deployment/relay"])["containers"][0]["image"] == f"acp-relay:{version}"


@pytest.mark.parametrize("script", ["schema.py", "dashboard.py"])
def test_generated_file_is_up_to_date(script):
    made = runpy.run_path(str(ROOT / "helm" / script))
    assert json.loads(made["TARGET"].read_text()) == json.loads(made["render"]()), f"run helm/{script}"


def test_settings_reach_the_relay_as_they_were_written(monkeypatch):
    origins = ["https://a.example", "https://b.example"]
    given = {"max-frames": 20_000_000, "lease": 0.5, "viewer": False, "cors-origin": origins, "prefix": "no"}
    for name, value in env_of(render(values={"settings": given})["Deployment/relay"]).items():
        monkeypatch.setenv(name, value or "")
    settings = Settings.from_env()
    assert (settings.max_frames, settings.lease, settings.viewer) == (20_000_000, 0.5, False)
    assert (list(settings.cors_origin), settings.prefix) == (origins, "no")


def test_grace_periods_follow_the_drains():
    pools = [POOL, POOL | {"name": "quick", "settings": {"worker-drain-seconds": 0}}]
    objects = render(values={"settings": {"drain-delay": 0, "drain-seconds": 90.5}, "workers": pools})
    grace = {
        name: pod_of(objects[f"Deployment/{name}"])["terminationGracePeriodSeconds"]
        for name in ("relay", "relay-worker-coder", "relay-worker-quick")
    }
    assert grace == {"relay": 101, "relay-worker-coder": 7238, "relay-worker-quick": 30}


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_turn_seconds": 86400.5}, {"redis_timeout": 60}, {"worker_drain_seconds": 600}, {"lease": 300}],
    ids=str,
)
def test_a_worker_is_not_killed_before_it_has_drained_and_stopped(settings):
    given = {name.replace("_", "-"): value for name, value in settings.items()}
    for values in ({"settings": given, "workers": [POOL]}, {"workers": [POOL | {"settings": given}]}):
        worker = render(values=values)["Deployment/relay-worker-coder"]
        assert 0 <= pod_of(worker)["terminationGracePeriodSeconds"] - seconds_to_stop(**settings) < 30
        assert ("RELAY_WORKER_DRAIN_SECONDS" in env_of(worker)) == ("worker_drain_seconds" in settings)


def test_only_replicas_get_the_webhooks_url_and_secret():
    url, named = "https://app.example/hooks", {"existingSecret": "hooks"}
    objects = render(values={"webhook": {"url": url, "secret": named}, "workers": [POOL]})
    replicas = objects["Deployment/relay"]
    assert env_of(replicas)["RELAY_WEBHOOK"] == url
    assert env_of(replicas)["RELAY_WEBHOOK_SECRET_FILE"] == "/etc/relay/webhook-secret"
    file = {"secret": {"name": "hooks", "items": [{"key": "webhook-secret", "path": "webhook-secret"}]}}
    assert file in pod_of(replicas)["volumes"][0]["projected"]["sources"]
    assert "hooks" not in json.dumps(objects["Deployment/relay-worker-coder"])
    replicas = render(values={"webhook": {"urlFrom": named, "secret": named}})["Deployment/relay"]
    source = {"secretKeyRef": {"name": "hooks", "key": "webhook-url"}}
    assert {"name": "RELAY_WEBHOOK", "valueFrom": source} in pod_of(replicas)["containers"][0]["env"]
    for webhook in (
        {"url": url},
        {"url": url, "urlFrom": named, "secret": named},
        {"url": url.replace("//", "//ann:password@"), "secret": named},
    ):
        assert "webhook" in template(values={"webhook": webhook}, check=False).stderr


def test_only_replicas_get_the_installs_policy():
    policy = {"retention": 60, "max-frames": 1000}
    values = {"settings": policy, "workers": [POOL, POOL | {"name": "own", "settings": policy}]}
    objects, variables = render(values=values), {"RELAY_RETENTION", "RELAY_MAX_FRAMES"}
    assert variables <= env_of(objects["Deployment/relay"]).keys()
    for pool in ("coder", "own"):
        assert not variables & env_of(objects[f"Deployment/relay-worker-{pool}"]).keys()
    notes = run("helm", "install", "relay", CHART, "--dry-run=client", "-f", "-", stdin=json.dumps(values))
    assert re.findall(r"in the pool (\w+) have no effect: (.+?)\.", notes.stdout) == [
        ("own", "retention, max-frames")
    ]
    assert "get secret relay-worker-own-keys" in notes.stdout


def test_a_pool_keeps_its_settings_to_itself_and_gets_no_jwt_secret():
    own = {"replicas": 0, "settings": {"max-turns": 5}, "livenessProbe": {"exec": {"command": ["true"]}}}
    objects = render(values={"settings": {"max-turns": 60}, "workers": [POOL | own, POOL | {"name": "b"}]})
    coder, other = objects["Deployment/relay-worker-coder"], objects["Deployment/relay-worker-b"]
    assert [env_of(each)["RELAY_MAX_TURNS"] for each in (coder, other)] == ["5", "60"]
    assert [each["spec"]["replicas"] for each in (coder, other)] == [0, 1]
    assert "httpGet" not in pod_of(coder)["containers"][0]["livenessProbe"]
    assert "jwt" not in json.dumps(coder).lower()


def test_a_pool_gets_a_url_and_its_own_key_and_nothing_for_redis_or_the_bucket():
    of_release_2 = {"archive": {"workerCredentials": {"existingSecret": "archive-reader"}}}
    values = of_release_2 | {
        "settings": {"prefix": "p", "min-replicas": 1, "archive-after": 60},
        "service": {"port": 80},
        "serviceAccountName": "bucket-owner",
        "externalWorkers": [{"name": "laptop", "keys": {"existingSecret": "mine", "key": "lines"}}],
    }
    files = ("--values", EXAMPLES / "production.yaml", "--values", EXAMPLES / "workers.yaml")
    objects = render(*files, values=values)
    worker = objects["Deployment/relay-worker-example"]
    assert env_of(worker)["RELAY_URL"] == "http://relay:80"
    assert not re.findall("redis|archive|bucket|prefix|min_replicas", json.dumps(worker).lower())
    assert secret_files(worker, "relay-secrets") == {
        "worker-keys": ("relay-worker-example-keys", "worker-keys")
    }
    assert secret_files(objects["Deployment/relay"], "relay-worker-keys") == {
        "example": ("relay-worker-example-keys", "worker-keys"),
        "laptop": ("mine", "lines"),
    }
    assert not [name for name in objects if "laptop" in name]
    assert "mine" not in json.dumps(objects["Role/relay-prepare"])


def secret_files(workload, volume):
    [found] = [each for each in pod_of(workload)["volumes"] if each["name"] == volume]
    secrets = [source["secret"] for source in found["projected"]["sources"]]
    return {item["path"]: (each["name"], item["key"]) for each in secrets for item in each["items"]}


def test_a_new_pool_changes_only_the_replicas_pods_and_a_new_order_changes_none():
    def pods(*names):
        objects = render(values={"workers": [POOL | {"name": name} for name in names]})
        return {name: pod_of(each) for name, each in objects.items() if "replicas" in each.get("spec", {})}

    before, after = pods("b"), pods("b", "a")
    assert [name for name in before if before[name] != after[name]] == ["Deployment/relay"]
    assert after == pods("a", "b")


def test_keda_scales_a_pool_that_has_a_volume_for_each_pod(cluster):
    pool = POOL | {"persistence": {"storage": "20Gi", "storageClass": "fast"}, "autoscaling": SCALING}
    values = {"workers": [pool], "serviceMonitor": {"enabled": True}}
    done, objects = dry_run(cluster, values=values), render(values=values)
    assert done.returncode == 0, done.stderr
    target = objects["ScaledObject/relay-worker-coder"]["spec"]["scaleTargetRef"]
    workers = objects[f"{target['kind']}/{target['name']}"]
    [claim] = workers["spec"]["volumeClaimTemplates"]
    mounts = {each["mountPath"]: each["name"] for each in pod_of(workers)["containers"][0]["volumeMounts"]}
    assert (claim["metadata"]["name"], claim["spec"]["storageClassName"]) == (mounts["/work"], "fast")
    assert mounts["/work"] not in [volume["name"] for volume in pod_of(workers)["volumes"]]


def selects(selector, labels):
    lacking = selector.get("matchExpressions", [])
    assert all(each["operator"] == "DoesNotExist" for each in lacking)
    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and not any(each["key"] in labels for each in lacking)


def covers(peer, other):
    """`other` is the labels of a pod in the release's namespace, or an address outside the cluster."""
    if isinstance(other, dict):
        return peer.keys() == {"podSelector"} and selects(peer["podSelector"], other)
    block = peer.get("ipBlock", {})
    inside = [
        ip_address(other) in ip_network(each)
        for each in (block.get("cidr"), *block.get("except", []))
        if each
    ]
    return inside[:1] == [True] and not any(inside[1:])


def lets_through(objects, direction, pod, other, *names_of_port):
    """What the NetworkPolicies say. No test has a network that enforces them."""
    policies = [each["spec"] for each in objects.values() if each["kind"] == "NetworkPolicy"]
    policies = [each for each in policies if direction in each and selects(each["podSelector"], pod)]
    peers = "from" if direction == "ingress" else "to"
    return not policies or any(
        any(port["port"] in names_of_port for port in rule["ports"])
        and (peers not in rule or any(covers(peer, other) for peer in rule[peers]))
        for policy in policies
        for rule in policy[direction]
    )


def test_network_policies_let_a_pool_reach_the_replicas_and_the_web_but_no_store():
    git = {"to": [{"ipBlock": {"cidr": "10.1.0.0/16"}}], "ports": [{"port": 443}]}
    pools = [POOL, POOL | {"name": "closed", "egress": {"internet": False, "rules": [git]}}]
    policy = {"enabled": True, "httpFrom": [{"podSelector": {"matchLabels": {"app": "gateway"}}}]}
    objects = render(values={"workers": pools, "networkPolicy": policy})
    names = ("Deployment/relay", "StatefulSet/relay-redis", "Deployment/relay-worker-coder")
    replica, redis, coder, closed = (
        objects[name]["spec"]["template"]["metadata"]["labels"]
        for name in (*names, "Deployment/relay-worker-closed")
    )

    def ends_that_allow(source, target, *port):
        out = lets_through(objects, "egress", source, target, *port)
        return out + lets_through(objects, "ingress", target, source, *port)

    for pool in (coder, closed):
        assert ends_that_allow(pool, replica, "http", 8750) == 2
        assert ends_that_allow(pool, redis, "redis", 6379) == 0
        assert lets_through(objects, "egress", pool, "10.96.0.10", 53)
    of_release_2 = {name: value for name, value in coder.items() if name != "acp-relay/worker"}
    assert [ends_that_allow(each, redis, "redis", 6379) for each in (replica, of_release_2)] == [2, 2]

    web, git_host = ("203.0.113.1", 443), ("10.1.0.1", 443)
    places = [web, git_host, ("203.0.113.1", 6380), ("169.254.0.1", 80), ("fd00::1", 80)]
    for pool, allowed in ((coder, [web]), (closed, [git_host])):
        assert [each for each in places if lets_through(objects, "egress", pool, *each)] == allowed


@pytest.mark.parametrize(
    ("limit", "maxmemory"), [("1.5Gi", 2**30), ("3G", 2 * 10**9), (3 * 10**9, 2 * 10**9)]
)
def test_maxmemory_is_two_thirds_of_the_memory_limit(limit, maxmemory):
    objects = render(values={"redis": {"bundled": {"resources": {"limits": {"memory": limit}}}}})
    words = pod_of(objects["StatefulSet/relay-redis"])["containers"][0]["args"]
    assert words[words.index("--maxmemory") + 1] == str(maxmemory)


def test_production_generates_nothing_and_alerts_on_its_own_pods():
    objects = render("--values", EXAMPLES / "production.yaml", "--namespace", "chat")
    assert not [name for name in objects if name.startswith(("Secret/", "StatefulSet/"))]
    assert "secrets" not in json.dumps(objects["Role/relay-prepare"])
    assert "replicas" not in objects["Deployment/relay"]["spec"]  # an upgrade must not undo the autoscaler
    watched = objects["ServiceMonitor/relay"]["spec"]["selector"]["matchLabels"]
    assert watched.items() <= objects["Service/relay-metrics"]["metadata"]["labels"].items()
    assert not watched.items() <= objects["Service/relay"]["metadata"]["labels"].items()
    for rule in objects["PrometheusRule/relay"]["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count('{job="relay-metrics", namespace="chat"') == rule["expr"].count("{") > 0
        assert rule["annotations"]["runbook_url"].endswith("#" + rule["alert"].lower())
    dashboard = objects["ConfigMap/relay-dashboard"]["data"]["acp-relay.json"]
    assert dashboard == (CHART / "files/dashboard.json").read_text()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"settings": {"retension": 60}}, "retension"),
        ({"settings": {"retention": "7d"}}, "retention"),
        ({"settings": {"max-depth": 2}}, "max-depth"),
        ({"settings": {"jwt-secret": ["x" * 32]}}, "jwt-secret"),
        ({"settings": {"min-replicas": 1}}, "min-replicas"),
        ({"auth": {"anonymous": True, "jwksUrl": "https://id.example"}}, "jwksUrl"),
        ({"auth": {"jwksUrl": "https://id.example"}, "settings": {"jwt-issuer": "i"}}, "jwt-audience"),
        ({"prepare": {"enabled": False}}, "existingSecret"),
        ({"redis": {"url": "redis://:password@host"}}, "url"),
        ({"redis": {"url": "redis://host", "ca": {"existingSecret": "ca"}}}, "rediss"),
        ({"redis": {"sentinelPassword": {"existingSecret": "s"}}}, "sentinel"),
        ({"redis": {"bundled": {"resources": {"limits": {"memory": "1GB"}}}}}, "memory"),
        ({"ingress": {"enabled": True}}, "host"),
        ({"httpRoute": {"enabled": True}}, "parentRefs"),
        ({"autoscaling": {"enabled": True, "cpu": 0}}, "openStreams"),
        ({"autoscaling": {"enabled": True, "minReplicas": 11}}, "maxReplicas"),
        ({"prometheusRule": {"enabled": True}}, "serviceMonitor"),
        ({"workers": [POOL | {"name": "n" * 40}], "fullnameOverride": "r" * 20}, "63 characters"),
        ({"workers": [POOL | {"autoscaling": SCALING}]}, "serviceMonitor.enabled"),
        ({"redis": {"password": {"asFile": True}}}, "existingSecret"),
        ({"workers": [POOL, POOL]}, "two pools"),
        ({"workers": [POOL], "externalWorkers": [{"name": "coder"}]}, "two pools"),
        ({"workers": [POOL | {"keys": {"existingSecret": "k"}}], "auth": {"anonymous": True}}, "anonymous"),
        ({"externalWorkers": [{"name": "laptop"}], "auth": {"anonymous": True}}, "externalWorkers"),
        ({"workers": [POOL | STORED | {"volumeMounts": [{"mountPath": "/work/"}]}]}, "persistence"),
        ({"workers": [POOL | STORED | {"name": "n" * 40}]}, "52 characters"),
        ({"workers": [POOL | ACCOUNT], "archive": {"url": "s3://chats"}} | ACCOUNT, "serviceAccountName"),
        (
            {"workers": [{"name": "a", "agUi": {"url": "http://a/"}}], "networkPolicy": {"enabled": True}},
            "egress",
        ),
        ({"workers": [{"name": "a", "aiSdk": ROUTE}], "networkPolicy": {"enabled": True}}, "egress"),
        ({"workers": [{"name": "a", "aiSdk": ROUTE, "agUi": ROUTE}]}, "workers"),
        ({"workers": [POOL | {"aiSdk": ROUTE}]}, "workers"),
        ({"workers": [{"name": "a", "openai": ROUTE}], "networkPolicy": {"enabled": True}}, "egress"),
        (
            {"workers": [{"name": "a", "openai": ROUTE, "settings": {"openai-api-key": "k"}}]},
            "openai-api-key",
        ),
        ({"workers": [POOL | {"comand": []}]}, "comand"),
        ({"workers": [POOL | {"agUi": {"url": "http://agent/"}}]}, "workers"),
        ({"workers": [{"name": "idle"}]}, "agUi"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_misspelt_or_contradictory_value_is_refused_by_name(values, named):
    done = template(values=values, check=False)
    assert done.returncode and named in done.stderr, done.stderr


def test_a_pool_for_a_model_gets_its_url_its_key_and_its_instructions():
    model = ROUTE | {
        "apiKey": {"existingSecret": "llm", "key": "key"},
        "instructions": 'Say "$(HOME)".\nÉ: {}',
    }
    found = render(values={"workers": [{"name": "a", "openai": model, "settings": {"config": ["model=m"]}}]})
    [worker] = found["Deployment/relay-worker-a"]["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value") or each.get("valueFrom") for each in worker["env"]}
    assert (env["RELAY_OPENAI"], env["RELAY_CONFIG"]) == (ROUTE["url"], "model=m")
    assert env["OPENAI_API_KEY"] == {"secretKeyRef": {"name": "llm", "key": "key"}}
    assert env["RELAY_INSTRUCTIONS"] == 'Say "$$(HOME)".\nÉ: {}'


def test_a_pool_for_an_ai_sdk_route_gets_its_url_its_headers_and_its_way_there():
    rule = {"to": [{"podSelector": {"matchLabels": {"app": "shop"}}}]}
    headers = {"existingSecret": "app", "key": "headers"}
    pool = {"name": "a", "aiSdk": ROUTE | {"headers": headers}, "egress": {"rules": [rule]}}
    found = render(values={"workers": [pool], "networkPolicy": {"enabled": True}})
    [worker] = found["Deployment/relay-worker-a"]["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value") or each.get("valueFrom") for each in worker["env"]}
    assert (env["RELAY_AI_SDK"], "RELAY_AG_UI" in env) == (ROUTE["url"], False)
    assert env["RELAY_AI_SDK_HEADERS"] == {"secretKeyRef": {"name": "app", "key": "headers"}}
    assert rule in found["NetworkPolicy/relay-worker-a"]["spec"]["egress"]

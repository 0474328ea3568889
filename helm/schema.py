"""Writes the chart's values.schema.json. Run it after changing a value or a setting: python helm/schema.py"""

import json
from pathlib import Path

from relay.settings import FIELDS, about, flag, kind_of

TARGET = Path(__file__).parent / "acp-relay/values.schema.json"

# The chart sets these from other values, or they mean nothing in a pod.
NOT_BY_VALUE = {
    *("redis", "redis_password", "redis_password_file", "sentinel_password", "sentinel_password_file"),
    *("jwt_secret", "jwt_secret_file", "jwks_url", "access_keys", "worker_keys", "allow_anonymous"),
    *("port", "metrics_port", "data_dir", "url", "token", "token_file", "archive"),
    *("webhook", "webhook_secret", "webhook_secret_file"),
    *("ag_ui", "ag_ui_headers", "ag_ui_headers_file", "ai_sdk", "ai_sdk_headers", "ai_sdk_headers_file"),
    *("openai", "openai_api_key", "openai_api_key_file", "openai_headers", "openai_headers_file"),
    "instructions",
}

ENDPOINTS = ("agUi", "aiSdk", "openai")

TEXT, SWITCH, MAPPING = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
FILLED, EMPTY = {"type": "string", "minLength": 1}, {"const": ""}
LABELS = {"type": "object", "additionalProperties": TEXT}
OBJECTS = {"type": "array", "items": MAPPING}
QUANTITY = {"type": ["string", "integer"], "pattern": r"^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$"}


def only(*required, **properties):
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def whole(least, most=None):
    return {"type": "integer", "minimum": least} | ({"maximum": most} if most else {})


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def at(path, schema):
    """The schema of values in which the one at this dotted path, if it is given, fits `schema`."""
    for key in reversed(path.split(".")):
        schema = {"properties": {key: schema}}
    return schema


def either(description, *ways_out):
    """Not if and then, because Helm's message for anyOf names each value that could be changed."""
    return {"description": description, "anyOf": [at(path, schema) for path, schema in ways_out]}


def setting(name):
    facts = about(name)
    bounds = {"minimum": facts.least, "maximum": facts.most}
    kinds = {
        bool: SWITCH,
        int: {"type": "integer", **bounds},
        float: {"type": "number", **bounds},
        tuple: {"type": "array", "items": matching(r"^\S+$")},
        str: {"enum": list(facts.choices)} if facts.choices else TEXT,
    }
    schema = kinds[kind_of(name)]
    return {"anyOf": [schema, {"enum": list(facts.no_limit)}]} if facts.no_limit else schema


SETTINGS = only(**{flag(name)[2:]: setting(name) for name in FIELDS if name not in NOT_BY_VALUE})
SETTINGS_REF = {"$ref": "#/definitions/settings"}
IMAGE = only(
    "repository", repository=FILLED, tag=TEXT, pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]}
)
SECRET = only("existingSecret", "key", existingSecret=TEXT, key=FILLED)
ENDPOINT = {"url": matching("^https?://[^@]+$"), "headers": SECRET}
POOL_NAME = matching("^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$")
WORKER_KEYS = only(existingSecret=TEXT, key=FILLED)
RESOURCES = only(requests=MAPPING, limits=MAPPING, claims=OBJECTS)
PLACEMENT = {
    "podSecurityContext": MAPPING,
    "podAnnotations": LABELS,
    "podLabels": LABELS,
    "priorityClassName": TEXT,
    "nodeSelector": LABELS,
    "tolerations": OBJECTS,
    "affinity": MAPPING,
}
POD = {
    "replicas": whole(0),
    "image": IMAGE,
    "resources": RESOURCES,
    "serviceAccountName": TEXT,
    **dict.fromkeys(("env", "envFrom", "volumes", "volumeMounts", "topologySpreadConstraints"), OBJECTS),
    **dict.fromkeys(("securityContext", "startupProbe", "readinessProbe", "livenessProbe"), MAPPING),
    **PLACEMENT,
}

VALUES = only(
    *("image", "settings", "auth", "redis", "resources", "service"),
    # Helm passes these two to a chart that is another's dependency.
    **{"global": MAPPING, "enabled": SWITCH},
    **POD,
    fullnameOverride=matching("^([a-z][-a-z0-9]{0,45})?$"),
    imagePullSecrets={"type": "array", "items": only("name", name=FILLED)},
    settings={"allOf": [SETTINGS_REF, {"required": ["drain-delay", "drain-seconds"]}]},
    auth=only(jwtSecret=SECRET, jwksUrl=matching("^(https?://.+)?$"), accessKeys=SECRET, anonymous=SWITCH),
    redis=only(
        # A user name may stand before the @. A password may not, since anyone can read a Deployment.
        url=matching(r"^(rediss?(\+sentinel|\+cluster)?://([^:@/]+@)?[^@]+)?$")
        | {"not": matching("[?&]password=")},
        password=only("existingSecret", "key", existingSecret=TEXT, key=FILLED, asFile=SWITCH),
        sentinelPassword=SECRET,
        ca=SECRET,
        clientCertificate=only(existingSecret=TEXT),
        bundled=only(
            image=IMAGE,
            resources=only(
                "limits",
                requests=MAPPING,
                limits={"type": "object", "required": ["memory"], "properties": {"memory": QUANTITY}},
            ),
            storage=QUANTITY,
            storageClass=TEXT,
            appendfsync={"enum": ["always", "everysec"]},
            **PLACEMENT,
        ),
    ),
    archive=only(
        url=matching(r"^(file:///[^?#]+|(s3|gs|az)://[\w.-]+(/[^?#]*)?)?$"),
        region=TEXT,
        endpoint=matching("^(https?://[^@]+)?$"),
        credentials=only(existingSecret=TEXT),
        # This has no effect. `helm upgrade --reuse-values` brings it along from version 0.2.0.
        workerCredentials=only(existingSecret=TEXT),
    ),
    webhook=only(
        url=matching(r"^(https?://[^@/\s]+(/\S*)?)?$"),
        urlFrom=only(existingSecret=TEXT, key=FILLED),
        secret=only(existingSecret=TEXT, key=FILLED),
    ),
    workers={
        "type": "array",
        "items": only(
            "name",
            agUi=only("url", **ENDPOINT),
            aiSdk=only("url", **ENDPOINT),
            openai=only("url", **ENDPOINT, apiKey=SECRET, instructions=TEXT),
            name=POOL_NAME,
            keys=WORKER_KEYS,
            persistence=only("storage", storage=QUANTITY, storageClass=TEXT),
            egress=only(internet=SWITCH, rules=OBJECTS),
            command={"type": "array", "minItems": 1, "items": TEXT},
            settings=SETTINGS_REF,
            autoscaling=only(
                *("prometheusUrl", "maxReplicas"),
                prometheusUrl=matching("^https?://[^@]+$"),
                minReplicas=whole(0),
                maxReplicas=whole(1),
                turnsPerWorker=whole(1),
                cooldownSeconds=whole(0),
                queueTimeout=whole(1, 86400),
                metadata=LABELS,
                authenticationRef=only("name", name=FILLED, kind=FILLED),
            ),
            **POD,
        )
        | {"oneOf": [{"required": ["image", "command"]}, *({"required": [kind]} for kind in ENDPOINTS)]}
        | {"not": {"anyOf": [{"required": ["command", kind]} for kind in ENDPOINTS]}},
    },
    externalWorkers={"type": "array", "items": only("name", name=POOL_NAME, keys=WORKER_KEYS)},
    prepare=only(enabled=SWITCH, podAnnotations=LABELS, podLabels=LABELS),
    service=only(
        type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, port=whole(1, 65535), annotations=LABELS
    ),
    ingress=only(enabled=SWITCH, className=TEXT, host=TEXT, tlsSecret=TEXT, annotations=LABELS),
    httpRoute=only(
        enabled=SWITCH, parentRefs=OBJECTS, hostnames={"type": "array", "items": FILLED}, annotations=LABELS
    ),
    autoscaling=only(
        enabled=SWITCH, minReplicas=whole(1), maxReplicas=whole(1), cpu=whole(0), openStreams=whole(0)
    ),
    podDisruptionBudget=only(
        enabled=SWITCH,
        maxUnavailable={"type": ["integer", "string"], "minimum": 1, "pattern": "^[1-9][0-9]?%$"},
    ),
    networkPolicy=only(enabled=SWITCH, httpFrom=OBJECTS, metricsFrom=OBJECTS, redisFrom=OBJECTS),
    serviceMonitor=only(enabled=SWITCH, interval=matching("^[1-9][0-9]*[sm]$"), labels=LABELS),
    prometheusRule=only(enabled=SWITCH, labels=LABELS, runbookUrl=matching("^(https?://[^#]+)?$")),
    dashboard=only(enabled=SWITCH, labels=LABELS, annotations=LABELS),
)

# fmt: off
ON, OFF, ZERO = {"const": True}, {"const": False}, {"const": 0}
RULES = [
    *(either("An anonymous relay has no credentials.", ("auth.anonymous", OFF), (f"auth.{path}", EMPTY))
      for path in ("jwtSecret.existingSecret", "jwksUrl", "accessKeys.existingSecret")),
    either("An anonymous relay has no keys to give to workers.",
           ("auth.anonymous", OFF), ("externalWorkers", {"maxItems": 0})),
    # Replicas would refuse to start, perhaps after the old ones have stopped. Variables may hold these too.
    either("Tokens of an identity provider need an issuer and an audience.",
           ("auth.jwksUrl", EMPTY), ("settings", {"required": ["jwt-issuer", "jwt-audience"]}),
           ("env", {"minItems": 1}), ("envFrom", {"minItems": 1})),
    *(either("A certificate needs a rediss URL.",
             (f"redis.{name}.existingSecret", EMPTY), ("redis.url", matching("^rediss")))
      for name in ("ca", "clientCertificate")),
    either("A password file needs a Secret.",
           ("redis.password.asFile", OFF), ("redis.password.existingSecret", FILLED)),
    either("A Sentinel password needs a Sentinel URL.",
           ("redis.sentinelPassword.existingSecret", EMPTY), ("redis.url", matching(r"^rediss?\+sentinel"))),
    either("The bundled Redis has no replica to wait for.",
           ("redis.url", FILLED), ("settings.min-replicas", ZERO)),
    either("The chart's NetworkPolicy does not cover an outside Redis.",
           ("redis.url", EMPTY), ("networkPolicy.redisFrom", {"maxItems": 0})),
    *(either("The archive needs a URL.", (f"archive.{path}", EMPTY), ("archive.url", FILLED))
      for path in ("endpoint", "credentials.existingSecret")),
    either("Webhooks go to one URL.", ("webhook.url", EMPTY), ("webhook.urlFrom.existingSecret", EMPTY)),
    either("An Ingress needs a host.", ("ingress.enabled", OFF), ("ingress.host", FILLED)),
    either("A route needs a Gateway.", ("httpRoute.enabled", OFF), ("httpRoute.parentRefs", {"minItems": 1})),
    either("An autoscaler needs a target.",
           ("autoscaling.enabled", OFF),
           ("autoscaling.cpu", whole(1)), ("autoscaling.openStreams", whole(1))),
    either("The alerts select the job that the ServiceMonitor makes.",
           ("prometheusRule.enabled", OFF), ("serviceMonitor.enabled", ON)),
]
# fmt: on


def render():
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": "Written by helm/schema.py."}
    return (
        json.dumps(head | VALUES | {"allOf": RULES, "definitions": {"settings": SETTINGS}}, indent=2) + "\n"
    )


if __name__ == "__main__":
    TARGET.write_text(render())

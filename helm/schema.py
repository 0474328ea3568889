"""Writes the chart's values.schema.json. Run it after changing a value or a setting: python helm/schema.py"""

import json
from pathlib import Path

from relay.settings import FIELDS, about, flag

TARGET = Path(__file__).parent / "acp-relay/values.schema.json"

# The chart sets these from other values, or they mean nothing in a pod.
NOT_BY_VALUE = {
    *("redis", "redis_password", "redis_password_file", "sentinel_password", "sentinel_password_file"),
    *("jwt_secret", "jwt_secret_file", "jwks_url", "access_keys", "allow_anonymous"),
    *("port", "metrics_port", "data_dir", "url", "token", "token_file"),
}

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


def rule(description, condition, consequence):
    return {"description": description, "if": condition, "then": consequence}


def setting(name):
    default, facts = FIELDS[name].default, about(name)
    bounds = {"minimum": facts.least, "maximum": facts.most}
    kinds = {
        bool: SWITCH,
        int: {"type": "integer", **bounds},
        float: {"type": "number", **bounds},
        tuple: {"type": "array", "items": matching(r"^\S+$")},
        str: {"enum": list(facts.choices)} if facts.choices else TEXT,
    }
    return kinds[type(default)]


SETTINGS = only(**{flag(name)[2:]: setting(name) for name in FIELDS if name not in NOT_BY_VALUE})
SETTINGS_REF = {"$ref": "#/definitions/settings"}
IMAGE = only(
    "repository", repository=FILLED, tag=TEXT, pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]}
)
SECRET = only("existingSecret", "key", existingSecret=TEXT, key=FILLED)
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
        password=SECRET,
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
    workers={
        "type": "array",
        "items": only(
            *("name", "image", "command"),
            name=matching("^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$"),
            command={"type": "array", "minItems": 1, "items": TEXT},
            settings=SETTINGS_REF,
            **POD,
        ),
    },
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

ON = {"const": True}
RULES = [
    *(
        rule("An anonymous relay has no credentials.", at("auth.anonymous", ON), at(f"auth.{path}", EMPTY))
        for path in ("jwtSecret.existingSecret", "jwksUrl", "accessKeys.existingSecret")
    ),
    *(
        rule(
            "A certificate needs a rediss URL.",
            at(f"redis.{name}.existingSecret", FILLED),
            at("redis.url", matching("^rediss")),
        )
        for name in ("ca", "clientCertificate")
    ),
    rule(
        "A Sentinel password needs a Sentinel URL.",
        at("redis.sentinelPassword.existingSecret", FILLED),
        at("redis.url", matching(r"^rediss?\+sentinel")),
    ),
    rule(
        "The bundled Redis has no replica to wait for.",
        at("redis.url", EMPTY),
        {
            "allOf": [
                at("settings.min-replicas", {"const": 0}),
                at("workers", {"items": at("settings.min-replicas", {"const": 0})}),
            ]
        },
    ),
    rule(
        "The chart's NetworkPolicy does not cover an outside Redis.",
        at("redis.url", FILLED),
        at("networkPolicy.redisFrom", {"maxItems": 0}),
    ),
    rule("An Ingress needs a host.", at("ingress.enabled", ON), at("ingress.host", FILLED)),
    rule(
        "A route needs a Gateway.", at("httpRoute.enabled", ON), at("httpRoute.parentRefs", {"minItems": 1})
    ),
    rule(
        "An autoscaler needs a target.",
        at("autoscaling.enabled", ON),
        {"anyOf": [at("autoscaling.cpu", whole(1)), at("autoscaling.openStreams", whole(1))]},
    ),
    rule(
        "The alerts select the job that the ServiceMonitor makes.",
        at("prometheusRule.enabled", ON),
        at("serviceMonitor.enabled", ON),
    ),
]


def render():
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": "Written by helm/schema.py."}
    return (
        json.dumps(head | VALUES | {"allOf": RULES, "definitions": {"settings": SETTINGS}}, indent=2) + "\n"
    )


if __name__ == "__main__":
    TARGET.write_text(render())

"""Prints docs/reference/settings.md from the declaration in relay/settings.py."""

from relay.settings import FIELDS, about, flag, variable

INTRO = """# Settings

This page lists every setting of the relay, its workers and its commands. You can give a setting in three
ways. These all keep sessions for a day:

```text
relay serve --retention 86400         # a flag
RELAY_RETENTION=86400 relay serve     # an environment variable
relay.Settings(retention=86400)       # a keyword in Python, with _ in place of each -
```

- A flag wins over its variable.
- A flag marked with … can be repeated. In its variable, separate the values with spaces.
- The variable for a flag with no value takes `true` or `false`. For example, `--no-viewer` is
  `RELAY_VIEWER=false`.
- Times are in seconds and sizes in bytes, as plain numbers with no unit.
- Each command uses only some of the settings. `relay COMMAND --help` lists them.

[Concepts](../concepts.md) explains words such as replica, worker, pool and lease.

<!-- scripts/settings_page.py makes this page from relay/settings.py. Change those files instead. -->"""

TITLES = {
    "redis": "Redis",
    "policy": "What the install keeps, for replicas",
    "log": "Sessions and turns, for whoever writes to Redis",
    "archiving": "The archive",
    "client": "Commands that call a relay",
    "publisher": "Publishers",
    "server": "The server",
    "webhooks": "Webhooks",
    "access": "Access",
    "tokens": "Tokens",
    "claims": "An identity provider's claims",
    "limits": "Limits",
    "worker": "Workers",
    "model": "A model as the agent",
    "logging": "Logs",
}

LEADS = {
    "redis": "[Connect to Redis](../how-to/redis.md) has the forms of the URL, and what Redis must provide.",
    "policy": "Give these to `relay serve`. Workers and other writers follow "
    "[the stored values](storage.md#retention).",
    "log": "Each replica, worker and publisher reads these for itself. They are not shared through Redis.",
    "archiving": "[The archive](../how-to/archive.md) takes finished turns out of Redis's memory.",
    "client": "Workers and the Python `Publisher` and `Client` use these too. "
    "[Commands](commands.md) says what happens with no URL.",
    "publisher": "These apply to the Python [`Publisher`](python.md#publisher) and to workers.",
    "server": "These apply to `relay serve`. `relay worker` also takes `--host`, `--metrics-port` and the "
    "two settings of the audit record.",
    "webhooks": "[Webhooks](webhooks.md) describes the events and their signatures.",
    "access": "[Control access](../how-to/access.md) shows how to set up credentials.",
    "tokens": "[Security](security.md#tokens) describes a token's claims.",
    "claims": "Use these if your tokens come from "
    "[an identity provider](security.md#claims-of-an-identity-provider) with claims of its own.",
    "limits": "[Limits](limits.md) says what a client gets when it passes each of these.",
    "worker": "These apply to `relay worker`. Those about turns and retries also apply to the Python "
    "[`Worker`](python.md#worker).",
    "model": "These apply to [`relay worker --openai`](models.md) and `relay demo --openai`.",
    "logging": "[Metrics and logs](metrics.md) describes what is logged.",
}


def row(name):
    default, facts = FIELDS[name].default, about(name)
    option = f"--no-{flag(name)[2:]}" if default is True else flag(name)
    value = (facts.unit or "|".join(facts.choices)).replace("|", "\\|")
    usage = " ".join(filter(None, [option, value, "…" * isinstance(default, tuple)]))
    shown = f"{default:.10g}" if type(default) in (int, float) else str(default or "").lower()
    meaning = facts.help + " This is on by default, and the flag turns it off." * (default is True)
    return f"| `{usage}` | `{variable(name)}` | {shown} | {meaning} |"


print(INTRO)
for group in dict.fromkeys(about(name).group for name in FIELDS):
    print(f"\n## {TITLES[group]}\n\n{LEADS[group]}\n")
    print("| Flag | Variable | Default | Meaning |\n|---|---|---|---|")
    print(*(row(name) for name in FIELDS if about(name).group == group), sep="\n")

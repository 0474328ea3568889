"""Prints docs/reference/settings.md from the declaration in relay/settings.py."""

from relay.settings import FIELDS, about, flag, variable

INTRO = """# Settings

Every setting is a flag, an environment variable and a keyword of `relay.Settings`: `--max-frames` is
`RELAY_MAX_FRAMES` and `max_frames`. A flag wins over its variable. A setting marked … may be repeated,
and its variable takes values with spaces between them.
`relay COMMAND --help` lists those that a command uses.

`python scripts/settings_page.py > docs/reference/settings.md` makes this page from `relay/settings.py`."""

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


def row(name):
    default, facts = FIELDS[name].default, about(name)
    option = f"--no-{flag(name)[2:]}" if default is True else flag(name)
    value = (facts.unit or "|".join(facts.choices)).replace("|", "\\|")
    usage = " ".join(filter(None, [option, value, "…" * isinstance(default, tuple)]))
    shown = f"{default:.10g}" if type(default) in (int, float) else str(default or "").lower()
    meaning = f"{facts.help} The flag turns that off." if default is True else facts.help
    return f"| `{usage}` | `{variable(name)}` | {shown} | {meaning} |"


print(INTRO)
for group in dict.fromkeys(about(name).group for name in FIELDS):
    print(f"\n## {TITLES[group]}\n\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|")
    print(*(row(name) for name in FIELDS if about(name).group == group), sep="\n")

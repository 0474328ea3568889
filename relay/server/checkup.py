"""Whether what a replica needs besides the store is in order: the issuer's keys, and open files."""

import resource
from collections.abc import AsyncIterator

from relay.findings import Finding
from relay.server.access import jwks, tokens
from relay.server.serve import files_for
from relay.settings import Settings


async def check_keys(settings: Settings) -> AsyncIterator[Finding]:
    """What `relay doctor` finds out about the issuer's keys at --jwks-url."""
    if missing := tokens.missing_for_jwks(settings):
        yield missing
    try:
        keys = await jwks.PublicKeys(settings.jwks_url, lambda: None).fetch()
    except ValueError as error:
        advice = "Take jwks_uri from the issuer's /.well-known/openid-configuration"
        yield Finding("fail", f"--jwks-url gives no keys: {error}", advice)
        return
    if keys:
        yield Finding(
            "ok", f"--jwks-url gives keys for {', '.join(sorted({key.algorithm_name for key in keys}))}"
        )
    else:
        yield Finding(
            "fail",
            "--jwks-url has no key that can sign",
            f"Have the issuer use one of {', '.join(jwks.ALGORITHMS)}",
        )
    if not settings.jwks_url.startswith("https:"):
        yield Finding("warn", "Whoever is on the way to it can make any token", "Use an https:// address")


async def check_open_files(settings: Settings) -> AsyncIterator[Finding]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most == resource.RLIM_INFINITY or (streams := files_for(most)[1]) >= settings.max_streams:
        yield Finding("ok", f"The limit allows the {settings.max_streams} streams of --max-streams")
    else:
        text = (
            f"The limit of {most} allows {streams} streams, not the {settings.max_streams} of --max-streams"
        )
        yield Finding("warn", text, "Raise it with ulimit -n, or LimitNOFILE for a service")

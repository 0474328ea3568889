"""An agent's input request, which ACP calls an elicitation. It has a form to fill in, or a URL to open."""

from relay.protocol.jsontext import member

ELICITATION_METHOD = "elicitation/create"
COMPLETION = "elicitation/complete"
"""The agent's notification that the user has finished at the URL. It names no session, only an id."""


def url_in(params: object) -> str | None:
    url = member(params, "url")
    return url if member(params, "mode") == "url" and isinstance(url, str) else None


def id_in(params: object) -> str | None:
    """The id that a request to open a URL shares with its completion."""
    found = member(params, "elicitationId")
    return found if isinstance(found, str) else None

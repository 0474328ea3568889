"""Resumable streams of agent output. These names are the public API; every other module is private."""

from relay.agents.publishing.blocking import BlockingPublisher, BlockingTurn
from relay.agents.publishing.publisher import Publisher
from relay.agents.publishing.turn import Turn
from relay.agents.workers.prompted import PromptedTurn
from relay.agents.workers.worker import Worker
from relay.client.events import End, Event, Frame, Gap, Invalid, Live, Reset
from relay.client.following import follow
from relay.protocol.errors import RelayError
from relay.server.access.grants import Grant
from relay.server.app import create_app
from relay.settings import Settings

__all__ = [
    "BlockingPublisher",
    "BlockingTurn",
    "End",
    "Event",
    "Frame",
    "Gap",
    "Grant",
    "Invalid",
    "Live",
    "PromptedTurn",
    "Publisher",
    "RelayError",
    "Reset",
    "Settings",
    "Turn",
    "Worker",
    "create_app",
    "follow",
]

"""The JSON documents that the HTTP API, the commands and a worker's setup script show of a session."""

from collections.abc import Mapping
from typing import Any

import msgspec

from relay.pacing import paced
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.turn_pages import turn_documents
from relay.protocol.feedback import Feedback
from relay.protocol.offsets import timestamp
from relay.protocol.reads.entries import Session
from relay.protocol.turns import Phase
from relay.protocol.writes.patches import title_of
from relay.store import Paths, Store

Document = dict[str, Any]


def session_document(session: str, state: Session) -> Document:
    details = state.details
    return {
        "sessionId": session,
        "offset": int(state.tail),
        "running": state.open_turn is not None,
        "turn": state.open_turn,
        "pending": [msgspec.Raw(frame) for frame in state.pending],
        "closed": state.closed,
        "updatedAt": timestamp(state.updated_ms),
        "expiresAt": None if state.expires_ms is None else timestamp(state.expires_ms),
        "agent": state.agent or None,
        "createdAt": timestamp(details.shown_created or state.updated_ms),
        "title": title_of(details),
        "metadata": msgspec.json.decode(details.metadata),
        "config": msgspec.json.decode(details.config),
        "queued": [{"id": prompt.id, "text": prompt.text} for prompt in details.queue],
    }


def feedback_document(feedback: Feedback) -> Document:
    return {
        "subject": feedback.subject,
        "rating": feedback.rating,
        "comment": feedback.comment,
        "updatedAt": timestamp(feedback.updated_ms),
    }


async def turns_document(
    paths: Paths, path: list[FoldedTurn], feedback: Mapping[int, list[Document]] | None = None
) -> Document:
    """The answer of `/turns`. It may have placeholders."""
    offset, conversation = int(paths.tail), Conversation()
    documents = await paced(turn_documents(path, conversation))
    for document, turn in zip(documents, path, strict=True):
        document.parent, document.siblings = (
            paths.tree.parent(turn.id, turn.previous),
            await paths.siblings_of(turn),
        )
        if feedback is not None:
            document.feedback = feedback.get(turn.id, [])
    has_more = path and documents[0].parent
    page = {"turns": documents, "next": path[0].id if has_more else None, "offset": offset}
    return page | {"plan": conversation.plan, "info": conversation.info}


def operator_document(session: str, state: Session) -> Document:
    """For a command that reads Redis itself. If no replica runs, nothing has ended a turn that is overdue."""
    is_running = state.open_turn is not None and not state.is_overdue
    return session_document(session, state) | {"running": is_running, "overdue": state.is_overdue}


async def inspection_document(store: Store, session: str) -> Document:
    """What `relay inspect` shows."""
    state, footprint = await store.log.state(session), await store.admin.footprint(session)
    is_resuming = bool(state.details.resume_token)
    return operator_document(session, state) | {
        "bare": state.bare,
        "waitingForWorker": state.phase is Phase.WAITING and not is_resuming,
        "suspended": state.phase is Phase.SUSPENDED or is_resuming,
        "leaseHolder": footprint.holder or None,
        "deadlineSeconds": state.due_in,
        "entries": footprint.entries,
        "bytes": footprint.bytes,
        "segments": len(footprint.segments),
        "archivedEntries": sum(segment.entries for segment in footprint.segments),
        "archivedBytes": sum(segment.size for segment in footprint.segments),
    }

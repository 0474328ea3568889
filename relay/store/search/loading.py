"""Makes a session's `SessionText` from its folded turns, or brings one up to date with the turns since."""

import asyncio
import contextlib
from collections.abc import Sequence

from relay.pacing import Pacer, paced
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders, search
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.replacements import MessageTurns, mentions_in
from relay.protocol.conversation.revisions import Revision
from relay.protocol.conversation.tree import Tree
from relay.protocol.offsets import Position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry
from relay.store.log.session_log import SessionLog
from relay.store.search.texts import SessionText, Version

_NORMALIZED_ASIDE_CHARS = 256 * 1024


async def load(log: SessionLog, session: str, version: Version, known: SessionText | None) -> SessionText:
    texts, revisions, messages = dict[int, bytes](), dict[int, list[Entry]](), MessageTurns()
    if not known and (turns := await log.conversations.archived_turns(session, int(version.tail or 0))):
        # These turns come without their branches, and only a replaced message needs those.
        await paced(_add_changes(turns, revisions, messages, Tree()))
        if all(Revision.in_entry(entry) for entries in revisions.values() for entry in entries):
            return await _text_with(log, session, version, turns, texts, revisions, messages)
        revisions, messages = {}, MessageTurns()
    # A search reads many chats once, and must not push those in use out of the cache of folded turns.
    paths = await log.conversations.open(session, keeps_turns=known is not None)
    if known and known.turns and known.trims == paths.trims and await paths.has_turn(known.turns[-1]):
        # The log still has that turn's start, so every turn before it is unchanged.
        texts, last = known.by_turn(), known.turns[-1]
        messages = known.messages.before(last)
        for turn, entries in known.revisions.items():
            revisions[turn] = [each for each in entries if each.position < last]
    turns = await paths.every_turn(since=(since := max(texts, default=1)))
    changed = await paced(_add_changes(turns, revisions, messages, paths.tree))
    earlier = [await paths.turn(target) for target in changed if target < since and target in texts]
    loaded = await _text_with(log, session, version, [*earlier, *turns], texts, revisions, messages)
    # What is trimmed is gone for good, but a segment that is damaged today may be repaired tomorrow.
    loaded.is_whole = paths.is_trimmed or not any(turn.has_damage for turn in turns)
    loaded.trims = paths.trims
    return loaded


def _add_changes(
    turns: Sequence[FoldedTurn], revisions: dict[int, list[Entry]], messages: MessageTurns, tree: Tree
) -> Pausable[set[int]]:
    """Add to `revisions` what these turns do to earlier ones. Returns the ids of those."""
    changed = set[int]()
    for turn in turns:
        mentions = yield from mentions_in(turn.entries)
        found = list(turn.revisions)
        if mentions and (replacements := (yield from messages.add(turn.id, mentions, tree))):
            entries = {entry.position: entry for entry in turn.entries}
            found += [(target, entries[mention.position]) for target, mention in replacements]
            found.sort(key=lambda each: each[1].position)
        for target, entry in found:
            revisions.setdefault(target, []).append(entry)
            changed.add(target)
    return changed


async def _text_with(
    log: SessionLog,
    session: str,
    version: Version,
    turns: Sequence[FoldedTurn],
    texts: dict[int, bytes],
    revisions: dict[int, list[Entry]],
    messages: MessageTurns,
) -> SessionText:
    """Add the turns to the `texts` so far."""
    pacer, moved = Pacer(), positions_of(revisions)
    for turn in turns:
        text = await text_of(log, session, turn, revisions.get(turn.id, ()), moved)
        is_long = len(text) > _NORMALIZED_ASIDE_CHARS
        texts[turn.id] = (
            await asyncio.to_thread(search.normalized, text) if is_long else search.normalized(text)
        )
        if pacer.is_due:
            await pacer.pause()
    loaded = SessionText(version, texts, search.normalized(version.shown_title), revisions)
    loaded.messages = messages
    return loaded


def positions_of(revisions: dict[int, list[Entry]]) -> set[Position]:
    return {entry.position for entries in revisions.values() for entry in entries}


async def text_of(
    log: SessionLog, session: str, turn: FoldedTurn, revisions: Sequence[Entry], moved: set[Position]
) -> str:
    """A revision counts on whichever branch it was made, so that nothing is found that was taken back.

    The `moved` entries count for the earlier turns that they change, and not for their own.
    """
    turn = turn.with_revisions(revisions) if revisions and turn.entries else turn
    text = await paced(search.text_of(turn.without(moved)))
    if not placeholders.is_in(text):
        return text
    async with contextlib.aclosing(log.conversations.fill(session, jsontext.dumps(text))) as slices:
        return jsontext.well_formed(jsontext.loads(b"".join([each async for each in slices])))

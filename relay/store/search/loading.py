"""Makes a session's `SessionText` from its folded turns, or brings one up to date with the turns since."""

import asyncio
import contextlib
from collections.abc import Sequence

from relay.pacing import Pacer, paced
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders, search
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.reads.entries import Entry
from relay.store.log.session_log import SessionLog
from relay.store.search.texts import SessionText, Version

_NORMALIZED_ASIDE_CHARS = 256 * 1024


async def load(log: SessionLog, session: str, version: Version, known: SessionText | None) -> SessionText:
    if not known and (turns := await log.conversations.archived_turns(session, int(version.tail or 0))):
        return await _text_with(log, session, version, turns, {}, {})
    # A search reads many chats once, and must not push those in use out of the cache of folded turns.
    paths = await log.conversations.open(session, keeps_turns=known is not None)
    texts, revisions = dict[int, bytes](), dict[int, list[Entry]]()
    if known and known.turns and known.trims == paths.trims and await paths.has_turn(known.turns[-1]):
        # The log still has that turn's start, so every turn before it is unchanged.
        texts, last = known.by_turn(), known.turns[-1]
        for turn, entries in known.revisions.items():
            revisions[turn] = [each for each in entries if each.position < last]
    turns = await paths.every_turn(since=(since := max(texts, default=1)))
    revised = {target for turn in turns for target, _ in turn.revisions if target < since and target in texts}
    earlier = [await paths.turn(target) for target in revised]
    loaded = await _text_with(log, session, version, turns, texts, revisions, earlier)
    # What is trimmed is gone for good, but a segment that is damaged today may be repaired tomorrow.
    loaded.is_whole = paths.is_trimmed or not any(turn.has_damage for turn in turns)
    loaded.trims = paths.trims
    return loaded


async def _text_with(
    log: SessionLog,
    session: str,
    version: Version,
    turns: Sequence[FoldedTurn],
    texts: dict[int, bytes],
    revisions: dict[int, list[Entry]],
    earlier: Sequence[FoldedTurn] = (),
) -> SessionText:
    """Add the turns to the `texts` and `revisions` so far. `earlier` has the old turns that they revise."""
    for turn in turns:
        for target, entry in turn.revisions:
            revisions.setdefault(target, []).append(entry)
    pacer = Pacer()
    for turn in (*earlier, *turns):
        text = await text_of(log, session, turn, revisions.get(turn.id, ()))
        is_long = len(text) > _NORMALIZED_ASIDE_CHARS
        texts[turn.id] = (
            await asyncio.to_thread(search.normalized, text) if is_long else search.normalized(text)
        )
        if pacer.is_due:
            await pacer.pause()
    return SessionText(version, texts, search.normalized(version.shown_title), revisions)


async def text_of(log: SessionLog, session: str, turn: FoldedTurn, revisions: Sequence[Entry]) -> str:
    """A revision counts on whichever branch it was made, so that nothing is found that was taken back."""
    text = await paced(search.text_of(turn.with_revisions(revisions) if revisions else turn))
    if not placeholders.is_in(text):
        return text
    async with contextlib.aclosing(log.conversations.fill(session, jsontext.dumps(text))) as slices:
        return jsontext.well_formed(jsontext.loads(b"".join([each async for each in slices])))

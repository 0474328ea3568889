"""Makes a session's `SessionText` from its folded turns, or brings one up to date with the turns since."""

import asyncio
import contextlib
from collections.abc import Sequence

from relay.pacing import paced
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders, search
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.reads.entries import Entry
from relay.store.log.paths import Paths
from relay.store.log.session_log import SessionLog
from relay.store.search.texts import SessionText, Version

_NORMALIZED_ASIDE_CHARS = 256 * 1024


async def load(log: SessionLog, session: str, version: Version, known: SessionText | None) -> SessionText:
    # A search reads many chats once, and must not push those in use out of the cache of folded turns.
    paths = await log.conversations.open(session, keeps_turns=known is not None)
    texts, revisions = dict[int, bytes](), dict[int, list[Entry]]()
    if known and known.turns and known.trims == paths.trims and await paths.has_turn(known.turns[-1]):
        # The log still has that turn's start, so every turn before it is unchanged.
        texts, last = known.by_turn(), known.turns[-1]
        revisions = {
            turn: [each for each in entries if each.position < last]
            for turn, entries in known.revisions.items()
        }
    read = {turn.id: turn for turn in await paths.every_turn(since=max(texts, default=1))}
    for turn in list(read.values()):
        for target, entry in turn.revisions:
            revisions.setdefault(target, []).append(entry)
            if target in texts and target not in read:
                read[target] = await paths.turn(target)
    for turn in read.values():
        text = await text_of(log, session, turn, revisions.get(turn.id, ()))
        is_long = len(text) > _NORMALIZED_ASIDE_CHARS
        texts[turn.id] = (
            await asyncio.to_thread(search.normalized, text) if is_long else search.normalized(text)
        )
    loaded = SessionText(version, texts, search.normalized(version.shown_title), revisions)
    loaded.trims, loaded.is_whole = paths.trims, _is_whole(paths, list(read.values()))
    return loaded


async def text_of(log: SessionLog, session: str, turn: FoldedTurn, revisions: Sequence[Entry]) -> str:
    """A revision counts on whichever branch it was made, so that nothing is found that was taken back."""
    text = await paced(search.text_of(turn.with_revisions(revisions) if revisions else turn))
    if not placeholders.is_in(text):
        return text
    async with contextlib.aclosing(log.conversations.fill(session, jsontext.dumps(text))) as slices:
        return jsontext.well_formed(jsontext.loads(b"".join([each async for each in slices])))


def _is_whole(paths: Paths, turns: Sequence[FoldedTurn]) -> bool:
    """What is trimmed is gone for good, but a segment that is damaged today may be repaired tomorrow."""
    return paths.is_trimmed or not any(turn.has_damage for turn in turns)

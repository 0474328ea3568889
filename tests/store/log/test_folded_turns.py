"""Whichever copy of a folded turn is read, it equals a fresh fold of the log."""

import contextlib
import json
import random
import re

import pytest

from relay.protocol.errors import RelayError
from relay.protocol.reads import cursors
from relay.store.archive.mover import RedisBehind
from relay.store.bucket import segments
from tests.harness.archiving import Site, turn
from tests.harness.buckets import Folder
from tests.harness.folding import any_turn, unfolded, views, with_revisions
from tests.harness.streams import chunk, ending, prompt

LOG, STATE = "relay:{s}:log", "relay:{s}:state"


async def entries_of(site):
    pager, entries = site.store.log.pager("s"), []
    while page := (await pager.read(entries[-1].position if entries else 0)).entries:
        entries += page
    return entries


def fresh_path(entries, last):
    """The path to a turn, from nothing but the log's entries."""
    turns, path = unfolded(entries), []
    while last:
        path.insert(0, turns[last])
        meta = json.loads(turns[last].entries[0].frame).get("params", {}).get("_meta", {})
        last = meta.get("relay", {}).get("parent", turns[last].previous)
    return with_revisions(path)


async def read_views(site, last):
    path = await (await site.store.log.paths("s")).through(last)
    slices = site.store.log.conversations.fill("s", views(path))
    return json.loads(b"".join([each async for each in slices]))


def stored_in_redis(redis):
    return [name for name in redis.client.hkeys(STATE) if name.startswith(b"f:")]


def stored_in(folder):
    return [path for path in folder.paths() if path.endswith(".folded")]


async def move_until_death(rng, site):
    """The mover dies at its first upload, its second or its third, or lives."""
    bucket, puts_left = site.store.archive.bucket, rng.randrange(8)
    await site.store.archive.marker.agree()

    async def put(path, data):
        nonlocal puts_left
        if (puts_left := puts_left - 1) < 0:
            raise RelayError("archive_unavailable", "the mover has died")
        await type(bucket).put(bucket, path, data)

    bucket.put = put
    with contextlib.suppress(RelayError, RedisBehind):
        await site.move("s")
    del bucket.put


@pytest.mark.parametrize("seed", range(4))
async def test_folded_turns_equal_a_fresh_fold_of_the_log(stack, monkeypatch, seed):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 30_000)
    rng, redis, folder = random.Random(seed), stack.redis(), Folder(stack)
    sites = [Site(redis, folder) for _ in range(3)]
    await sites[0].append("s", *any_turn(rng))
    unsent, backup, entries = [], None, await entries_of(sites[0])
    for _ in range(50):
        site, turns = rng.choice(sites), list(unfolded(entries))
        match rng.choice(["write"] * 8 + ["move", "move", "back up", "roll back", "die", "lose"]):
            case "write":
                parent = rng.choice([None, None, None, 0, *rng.sample(turns, 1)])
                unsent = unsent or any_turn(rng, turns, parent)
                count = rng.choice([len(unsent), rng.randint(1, len(unsent))])
                await site.append("s", *unsent[:count])
                unsent = unsent[count:]
            case "move":
                await move_until_death(rng, site)
            case "back up":
                backup = {key: redis.client.dump(key) for key in (LOG, STATE)}, unsent
            case "roll back" if backup:
                redis.client.delete(LOG, STATE)
                for key, value in filter(all, backup[0].items()):
                    redis.client.restore(key, 0, value)
                unsent = backup[1]
            case "die":  # What it had yet to save is lost, and its turn is ended for it.
                await site.store.close()
                sites[sites.index(site)] = site = Site(redis, folder)
                if entries[-1].turn > 0:
                    await site.append("s", ending("cancelled"))
                    unsent = []
            case "lose":
                for name in stored_in_redis(redis)[:2]:
                    redis.client.hdel(STATE, name)
                for path in sorted(stored_in(folder))[-2:]:
                    folder.store.put(path, b"damaged") if rng.random() < 0.5 else folder.store.delete(path)
        entries = await entries_of(site)
        last = rng.choice([abs(entries[-1].turn), *rng.sample(list(unfolded(entries)), 1)])
        assert await read_views(rng.choice(sites), last) == json.loads(views(fresh_path(entries, last)))
    for site in sites:
        await site.store.close()


def text_of(entries):
    """The label of each frame that has one, and a bar for each gap."""
    return "".join(
        "".join(re.findall(r"<\w+>", each.frame.decode())) if each.frame else "|" for each in entries
    )


async def offsets_left(site):
    pager, cursor, left = site.store.log.pager("s"), 0, set()
    while (page := await pager.read(cursor)).entries or cursors.check(cursor, page.extent) == "gap":
        left |= {each.position for each in page.entries}
        cursor = page.entries[-1].position if page.entries else page.extent.removed
    return left


@pytest.mark.parametrize("has_forks", [False, True], ids=["one branch", "forks"])
@pytest.mark.parametrize("seed", [1, 2, 7, 9, 16, 25, 32, 40])
async def test_after_trims_a_path_has_all_that_is_left_of_it_and_shows_each_gap(stack, seed, has_forks):
    rng, redis, folder = random.Random(seed), stack.redis(), Folder(stack)
    sites, unsent, written, paths_to = [Site(redis, folder) for _ in range(2)], [], {}, {0: []}

    async def write(site, label):
        nonlocal unsent
        latest = parent = max(paths_to)
        if not unsent:
            unsent = [prompt(f"<q{label}>"), chunk(f"<a{label}>"), chunk(f"<b{label}>"), ending()]
            known = await site.store.log.paths("s") if has_forks and latest and rng.random() < 0.3 else None
            if known and await known.has_turn(chosen := rng.choice(list(paths_to))):
                unsent[0]["params"]["_meta"] = {"relay": {"parent": (parent := chosen)}}
        await site.append("s", *unsent[: (count := rng.randint(1, 4))])
        unsent = unsent[count:]
        for entry in (await site.store.log.pager("s").read(max(written, default=0))).entries:
            written[entry.position] = entry
            paths_to.setdefault(abs(entry.turn), list(paths_to[parent])).append(entry.position)

    await write(sites[0], "")
    for number in range(40):
        site = rng.choice(sites)
        for step in rng.choices(["write", "write", "write", "move", "trim"], k=rng.randint(1, 5)):
            if step == "write":
                await write(site, number)
            elif step == "move" and seed % 3:
                await site.move("s")
            elif step == "trim":
                redis.client.xtrim(LOG, maxlen=rng.randint(1, 6), approximate=False)
        paths, left = await site.store.log.paths("s"), await offsets_left(site)
        earlier = None
        if rng.random() < 0.5:  # A worker reads the history of its turn in this way.
            earlier = await paths.before(paths.tree.latest, count := rng.choice([1, 100]))
        shown = "".join(text_of(each.entries) for each in await paths.through(paths.tree.latest))
        wanted = "".join(text_of([written[at]]) if at in left else "|" for at in paths_to[max(paths_to)])
        # A gap that has taken only another branch's turns may show too, since nothing says whose they were.
        parts = [
            "[|]+" if each[0] == "|" else each + "[|]*" * has_forks
            for each in re.findall(r"[|]+|<\w+>", wanted)
        ]
        assert re.fullmatch("[|]*" * has_forks + "".join(parts), shown), (wanted, shown)

        path = [each.id for each in await paths.through(paths.tree.latest)]
        assert earlier is None or [each.id for each in earlier] == path[:-1][-count:]
        if number % 13 == 0:
            pages = [await site.turns("s", 2)]
            while pages[0]["next"]:
                pages.insert(0, await site.turns("s", 2, before=pages[0]["next"]))
            assert [each["turn"] for page in pages for each in page["turns"]] == path
    for site in sites:
        await site.store.close()


async def test_a_process_that_is_new_to_a_chat_reads_no_tokens_from_redis_or_the_bucket(stack):
    redis, folder = stack.redis(), Folder(stack)

    async def read_anew():
        """The page, and the bytes that Redis has sent for it."""
        await (site := Site(redis, folder)).store.set_up()
        await site.store.log.state("s")
        sent = redis.client.info("stats")["total_net_output_bytes"]
        page = await site.turns("s", 200)
        await site.store.log.conversations.flush()
        sent = redis.client.info("stats")["total_net_output_bytes"] - sent
        await site.store.close()
        return page, sent

    writer = Site(redis, folder)
    for number in range(100):
        await writer.append("s", *turn(*[f"{number} "] * 100))
    page, from_tokens = await read_anew()
    again, from_folded = await read_anew()
    assert again == page and from_folded < from_tokens / 30

    await writer.move("s")
    assert not stored_in_redis(redis) and redis.client.memory_usage(STATE, samples=0) < 3000
    for path in folder.segments():
        (folder.path / path).rename(folder.path / f"{path}.away")
    assert (await read_anew())[0] == page
    await writer.store.close()


async def test_segments_without_folded_turns_get_them_after_their_first_read(stack):
    site = Site(stack.redis(), folder := Folder(stack))
    await site.append("s", *turn("a", "b"))
    await site.move("s")
    [path] = stored_in(folder)
    folder.store.delete(path)
    assert await site.check() == []
    assert (await site.turns("s", 20))["turns"][0]["items"][1]["text"] == "ab"
    await site.store.log.conversations.flush()
    await site.work()
    assert stored_in(folder) == [path] and await site.check() == []
    await site.store.close()


async def test_folded_turns_go_with_what_is_trimmed_or_deleted(stack):
    relay = stack.relay(redis := stack.redis(), max_frames=10)
    site = Site(redis, None)
    relay.http.get("/v1/sessions")
    for number in range(6):
        await site.append("s", prompt(f"q{number}"), chunk(f"a{number}"), ending())
        page = await site.turns("s", 20)
        await site.store.log.conversations.flush()
    shown = [[item.get("text", item["type"]) for item in each["items"]] for each in page["turns"]]
    assert shown == [["gap", "ending"], *([f"q{n}", f"a{n}", "ending"] for n in (3, 4, 5))]
    assert len(stored_in_redis(redis)) == 3
    await site.store.log.delete("s")
    assert not stored_in_redis(redis)
    await site.store.close()

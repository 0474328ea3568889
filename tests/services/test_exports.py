"""Exporting sessions, and importing them elsewhere."""

import gzip
import io
import json
import stat

import pytest

from relay.cli.exports import _lines_of
from relay.protocol.errors import RelayError
from relay.services import exports
from relay.services.imports import Importer, ImportOptions
from relay.store.events import Action, SessionCreated
from tests.harness.archiving import Site, turn, wait_until_moved
from tests.harness.buckets import Folder
from tests.harness.credentials import bearer, token
from tests.harness.files import MIB, link, noise, upload
from tests.harness.lifecycle import changes_of
from tests.harness.processes import run_relay
from tests.harness.record import add_turn, publish, rate, revision, said
from tests.harness.streams import ask, chunk, ending, prompt
from tests.harness.talking import Chat
from tests.harness.waiting import eventually


@pytest.fixture
async def new_site(stack):
    sites = []

    async def make(has_archive=True, place=None, redis=None, **settings):
        sites.append(
            Site(redis or stack.redis(), place or (Folder(stack) if has_archive else None), **settings)
        )
        if not place:
            await sites[-1].store.set_up()
        return sites[-1]

    yield make
    for site in sites:
        await site.store.close()


async def export(site, prefix=""):
    sessions = await exports.find_sessions(site.store, prefix, ["*"])
    return b"".join([piece async for piece in exports.export(site.store, prefix, sessions)])


async def load(site, data, **options):
    """Returns what became of each session, and last the fault of the file if it has one."""
    outcomes, file = [], io.BytesIO(data)
    file.name = "the file"
    try:
        await Importer(site.store, ImportOptions(**options), [Action("import")], outcomes.append).run(
            _lines_of(file)
        )
    except (RelayError, ValueError) as error:
        return [*sorted(outcomes, key=lambda each: each.session), str(error)]
    return sorted(outcomes, key=lambda each: each.session)


def kinds(outcomes):
    return [getattr(each, "kind", each) for each in outcomes]


def body_of(data):
    return data.partition(b"\n")[2]


@pytest.mark.slow
async def test_a_person_is_exported_erased_and_imported_by_the_commands(site, session, tmp_path):
    chat = await Chat.create(
        site, "pool", token(sub="ann"), sessionId=f"{session}:1", title="T\u2028", metadata={"a": 1}
    )
    url = await upload(chat, content := noise(MIB + 7), "a b.bin")
    first = await add_turn(chat, "Hi \ud83d", said("Old", "m"), chunk("x" * 100_000), blocks=[link(url)])
    await add_turn(chat, "Other branch", "Yes", parent=0)
    await rate(chat, first, -1, comment="Hm")
    wait_until_moved(site.redis, chat.session)
    await add_turn(chat, "On", revision(turn=first, messageId="m", withdrawn=True), *"ab" * 400, parent=first)
    empty = await Chat.create(site, token=chat.token, sessionId=f"{session}:2")

    async def shown():
        documents = [await each.state() for each in (chat, empty)]
        return documents, (await chat.request("GET", "/turns")).text, await chat.frames()

    before, file = await shown(), tmp_path / "ann.jsonl"
    by_url = {"RELAY_URL": site.url, "RELAY_TOKEN": token()}
    by_redis = {"RELAY_REDIS": site.redis.url, "RELAY_ARCHIVE": site.place.url}
    done = run_relay("export", f"{session}:", "-o", file, env=by_url)
    assert (done.stderr, stat.S_IMODE(file.stat().st_mode)) == (b"Exported 2 sessions.\n", 0o600)
    done = run_relay("delete", "--prefix", f"{session}:", env=by_redis, input=b"")
    assert (done.returncode, done.stderr[:19]) == (0, b"Deleted 2 sessions.")
    done = run_relay("import", "--undelete", file, env=by_redis)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"2 imported\n")

    assert await shown() == before
    assert (await chat.request("GET", f"/files/{url[-32:]}")).content == content
    listed = site.http.get("/v1/sessions", params={"prefix": session}, headers=bearer()).json()["sessions"]
    assert {each["sessionId"] for each in listed} == {chat.session, empty.session}
    assert list(map(type, changes_of(site.redis, chat.session)[-1].events)) == [SessionCreated, Action]
    wait_until_moved(site.redis, chat.session)
    await eventually(
        lambda: not any(site.redis.client.zmscore("relay:{*}:unarchived", [chat.session, empty.session]))
    )
    again = site.http.get("/v1/export", params={"prefix": f"{session}:"}, headers=bearer())
    assert body_of(again.content) == body_of(file.read_bytes())
    await publish(chat, prompt("More"), ending())


async def test_an_import_outlasts_an_earlier_delete_of_its_id_and_a_restore(stack, new_site):
    site = await new_site()
    await site.store.log.create("a", "pool")
    await site.append("a", *turn("Hello"))
    [first] = (before := await site.turns("a", 9))["turns"]
    await site.store.log.rate("a", first["turn"], "ann", 1, "Good")
    await site.move("a")
    data = await export(site)
    assert kinds(await load(site, data)) == ["present"]
    await site.store.log.delete("a")
    assert "still being erased" in (await load(site, data, undeletes=True))[0].detail
    await site.work()
    assert "--undelete" in (await load(site, data))[0].detail

    site.redis.client.delete("relay:{a}:state")  # Seven days have passed.
    assert kinds(await load(site, data)) == ["imported"]
    await site.work()
    assert await site.segments("a") and await site.check() == []

    site.redis.client.flushall()
    (site.place.path / "owner.json").unlink()  # A restore would wait to see whether that owner is alive.
    restored = await new_site(place=site.place, redis=site.redis)
    assert [each.kind async for each in restored.store.archive.restore(lambda *_: None, force=True)] == [
        "restored"
    ]
    assert await restored.turns("a", 9) == before
    assert body_of(await export(restored)) == body_of(data)


async def test_gaps_bare_sessions_and_open_turns(new_site):
    source, target = await new_site(), await new_site(has_archive=False, retention=1000)
    for text in "abc":
        await source.append("trimmed", *turn(text, text))
    source.redis.client.xtrim("relay:{trimmed}:log", maxlen=6, approximate=False)
    for sequence, frame in zip(
        (998, 999, 1000, 1001), (prompt("Hi"), chunk("a"), "bad", ending()), strict=True
    ):
        source.redis.client.xadd("relay:{bare}:log", {"frame": json.dumps(frame)}, id=f"5000-{sequence}")
    await source.append("open", prompt("Hi"), ask())
    await source.append("damaged", *turn("Lost"))
    await source.move("damaged")
    await source.append("damaged", *turn("Kept"))
    (source.place.path / source.place.segments()[0]).write_bytes(b"")

    data = await export(source)
    assert json.loads(data.splitlines()[-1]) == {"type": "complete", "sessions": 4, "damaged": 1}
    outcomes = await load(target, data)
    assert [(each.kind, bool(each.detail)) for each in outcomes] == [
        ("imported", each) for each in (0, 1, 1, 0)
    ]
    assert await target.turns("trimmed", 9) == await source.turns("trimmed", 9)
    assert await target.read("trimmed") == await source.read("trimmed")
    [bare] = (await target.turns("bare", 9))["turns"]
    assert [item["type"] for item in bare["items"]] == ["user", "agent", "invalid", "ending"]
    assert (await target.turns("open", 9))["turns"][0]["stopReason"] == "cancelled"
    assert b"Kept" in await target.read("damaged") and b"event: gap" in await target.read("damaged")
    assert 990 < target.redis.client.ttl("relay:{bare}:log") <= 1000
    assert kinds(await load(target, data)) == ["present"] * 4


async def test_a_file_that_is_damaged_cut_or_saved_in_another_form(new_site):
    async def content():
        yield b"The file"

    source, target, plain = await new_site(), await new_site(), await new_site(has_archive=False)
    for name in "abc":
        await source.append(name, *turn("Héllo", name))
    await source.store.files.write("b", content(), "b.txt", "text/plain")
    data = await export(source)
    lines, text = data.splitlines(keepends=True), data.decode()

    async def tried(given):
        outcomes = await load(target, given)
        for key in target.redis.client.keys("relay:{[abc]}:*"):
            target.redis.client.delete(key)
        return outcomes

    spaced = "\n\n".join(json.dumps(json.loads(line), sort_keys=True) for line in lines).encode()
    for given in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        gzip.compress(data),
        spaced,
    ):
        assert kinds(await load(target, given)) == ["imported"] * 3
        assert body_of(await export(target)).count(b"\n") == len(lines) - 1
        await tried(b"")
    assert sorted(kinds(await tried(data + data))) == ["imported"] * 3 + ["present"] * 3

    part = next(number for number, line in enumerate(lines) if b'"part"' in line)
    for given, fault in [
        (
            data.replace(b"VGhlIGZpbGU=", b"VGhlIGZpbGY="),
            f"line {part + 1}: this part of a file does not match",
        ),
        (b"".join(lines[: part + 2] + lines[part + 3 :]), "had 6 lines, and this file has 5"),
        (data.replace(b'"text":"b"', b'"text":"\xff"'), "not UTF-8"),
        (data.replace(b'"text":"b"', b'"text":b'), "not JSON"),
        (data.replace(b'"sessionId":"b"', b'"sessionId":"b b"'), "a session id has"),
    ]:
        outcomes = await tried(given)
        assert kinds(outcomes) == ["imported", "skipped", "imported"] and fault in outcomes[1].detail
    cut = await load(target, b"".join(lines[: part + 3])[:-9])
    assert kinds(cut)[:2] == ["imported", "skipped"] and "cut short" in cut[2]
    assert not target.redis.client.keys("relay:{b}:*")
    assert kinds(await load(target, data)) == ["present", "imported", "imported"]
    for given, fault in [
        (b"", "empty"),
        (b"a,b\n", "no export"),
        (data.replace(b'"version":1', b'"version":2'), "version 2"),
        (gzip.compress(data)[:-20], "to its end"),
    ]:
        assert fault in (await load(target, given))[-1]

    assert "--without-files" in (await load(plain, data))[1].detail
    assert kinds(await load(plain, data, without_files=True)) == ["present", "imported", "present"]

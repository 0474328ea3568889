"""GET /v1/sessions?q="""

import asyncio
import json

import pytest

from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store import Store
from relay.store.search import session_search
from tests.harness.archiving import Site
from tests.harness.buckets import Folder
from tests.harness.folding import revision, text
from tests.harness.streams import append, chunk, ending, prompt, update
from tests.harness.waiting import eventually, wait_until


def search(relay, prefix, words, **query):
    return relay.http.get("/v1/sessions", params={"prefix": prefix, "q": words, **query}).json()


def matches(relay, prefix, words):
    found = search(relay, prefix, words)["sessions"]
    return {each["sessionId"].removeprefix(prefix): each["match"] for each in found}


def say(relay, session, asked, *said, parent=None):
    """Stores a whole turn, and returns its id once the list has the session."""
    start = prompt(asked)
    start["params"] |= {} if parent is None else {"_meta": {"relay": {"parent": parent}}}
    append(
        relay, session, start, *(chunk(each) if isinstance(each, str) else each for each in said), ending()
    )
    wait_until(lambda: search(relay, session, "")["sessions"])
    return relay.http.get(f"/v1/sessions/{session}/turns").json()["turns"][-1]["turn"]


def test_a_chat_is_found_by_its_title_its_prompts_and_its_answers(relay, other_relay, session):
    first = say(relay, f"{session}:trip", "Plan a trip to Lisbon", "Take the ", "tr", "am to Bel", "ém.")
    second = say(relay, f"{session}:trip", "And to eat?", "Sardines, by the tram stop.")
    say(relay, f"{session}:other", "Hello", "Hi")
    relay.http.patch(f"/v1/sessions/{session}:trip", json={"title": "Summer holiday"})

    def found(words):
        return matches(other_relay, f"{session}:", words)

    assert found("LISBON") == {
        "trip": {"turn": first, "snippet": "Plan a trip to Lisbon Take the tram to Belém."}
    }
    assert found("holiday") == {"trip": {"turn": None, "snippet": "Summer holiday"}}
    assert found("tram")["trip"]["turn"] == second
    assert found("tram belém")["trip"]["turn"] == first
    assert found("summer  sardines lisbon").keys() == {"trip"}
    assert found("lisbon hello") == found("lisbontake") == {}
    [listed] = search(other_relay, session, "sardines")["sessions"]
    del listed["match"]
    assert listed == relay.http.get(f"/v1/sessions/{session}:trip").json()


@pytest.mark.parametrize(
    ("said", "words"),
    [
        (["我们明天去北", "京开会。"], "北京"),
        (["Die STRASSE ist gesperrt"], "straße"),
        (["Привет, МИР"], "мир привет"),
        (["ΟΔΟΣ"], "οδος"),
        (["İstanbul and ISPARTA"], "istanbul \N{LATIN SMALL LETTER DOTLESS I}sparta"),
        (["cafe\N{COMBINING ACUTE ACCENT}"], "CAFÉ"),
        (["ｶﾀｶﾅ"], "カタカナ"),
        (["half \ud83d", "\ude00 whole"], "😀"),
        (['a "quoted" C:\\path (.*)'], '"quoted" c:\\path (.*)'),
    ],
)
def test_a_word_is_found_in_any_letter_case_and_script(relay, session, said, words):
    say(relay, session, "Hi", *said)
    whole = "".join(said).encode("utf-16", "surrogatepass").decode("utf-16")
    assert matches(relay, session, words)[""]["snippet"] == f"Hi {whole}"


def test_the_snippet_shows_the_word_far_inside_a_long_answer(relay, session):
    long = "Größe ﬁ " * 3000
    say(relay, session, "Hi", update("agent_message", messageId="m", content=[text(f"{long}needle {long}")]))
    snippet = matches(relay, session, "needle")[""]["snippet"]
    assert snippet.startswith(f"…{long[-40:]}needle Größe") and snippet.endswith("…") and len(snippet) < 170


def test_only_what_the_user_and_the_agent_wrote_is_searched(relay, session):
    thought = update("agent_thought_chunk", content=text("pondering"))
    tool = update("tool_call", toolCallId="t", title="grepping", rawOutput="output")
    say(relay, session, "Hi", thought, tool, "Done")
    assert [bool(matches(relay, session, words)) for words in ("done", "pondering", "grepping", "text")] == [
        True,
        False,
        False,
        False,
    ]


def test_a_search_follows_every_change_on_another_replica(relay, other_relay, session):
    def found(words):
        return matches(other_relay, session, words).get("")

    first = say(
        relay, session, "Hi", update("agent_message_chunk", messageId="m", content=text("At Elm Street"))
    )
    assert found("elm")
    edited = say(relay, session, "Hello again", "Fresh", parent=0)
    assert (found("elm")["turn"], found("fresh")["turn"]) == (first, edited)

    say(
        relay,
        session,
        "Forget it",
        revision(turn=first, messageId="m", content=[text("At home")]),
        parent=first,
    )
    for _ in range(2):  # The second time, the revision is from an earlier search.
        assert (found("elm"), found("home")) == (None, {"turn": first, "snippet": "Hi At home"})
        say(relay, session, "More", "More")
    assert matches(relay, session, "elm") == {}

    append(relay, session, prompt("Go"), chunk("half"))
    assert found("half")
    append(relay, session, chunk("way"), ending())
    assert found("halfway")

    relay.http.patch(f"/v1/sessions/{session}", json={"title": "Renamed"})
    assert found("renamed")
    relay.http.delete(f"/v1/sessions/{session}")
    assert found("home") is None


def whole(said):
    return update("agent_message", messageId="m", content=[text(said)])


def test_a_message_that_a_later_turn_has_replaced_is_found_only_as_it_is_now(relay, other_relay, session):
    def found(replica):
        return {
            word: each["turn"]
            for word in ("elm", "oak", "ash", "fir")
            for each in matches(replica, session, word).values()
        }

    first = say(relay, session, "Hi", update("agent_message_chunk", messageId="m", content=text("Elm")))
    sibling = say(relay, session, "Hi again", whole("Fir"), parent=0)
    assert found(relay) == {"elm": first, "fir": sibling}
    say(relay, session, "Change it", whole("Oak"), parent=first)
    assert found(relay) == {"oak": first, "fir": sibling}
    say(relay, session, "Once more", whole("Ash"))
    assert found(relay) == found(other_relay) == {"ash": first, "fir": sibling}
    assert matches(relay, session, "ash")[""]["snippet"] == "Hi Ash"


def test_a_search_pages_as_the_list_does(relay, session):
    for number in range(7):
        say(relay, f"{session}:{number}", "Hi", "odd" if number % 2 else "even")
    pages = [search(relay, session, "even", limit=3)]
    pages.append(search(relay, session, "even", limit=3, cursor=pages[0]["next"]))
    assert [[each["sessionId"][-1] for each in page["sessions"]] for page in pages] == [
        ["6", "4", "2"],
        ["0"],
    ]
    assert pages[1]["next"] is None


async def test_a_page_that_runs_out_of_time_says_where_to_go_on(relay, redis, session, monkeypatch):
    for number in range(5):
        say(relay, f"{session}:{number}", "Hi", "odd" if number % 2 else "even")
    monkeypatch.setattr(session_search, "PAGE_SECONDS", 0)
    async with Store(Settings(redis=redis.url, max_buffered_bytes=5000)) as store:  # Two texts fit.
        pages, cursor = [], ""
        while cursor is not None:
            found, cursor = await store.search.page(
                [f"{session}*"], [b"odd"], 50, updated_after=0, cursor=cursor
            )
            pages.append([name[-1] for name in found])
    assert pages == [[], ["3"], [], ["1"], []]


async def test_archived_chats_are_searched_and_a_bucket_that_fails_is_no_empty_result(stack):
    site = Site(stack.redis(), place := Folder(stack))
    await site.append("old", prompt("First"), chunk("arch"), chunk("ived"), ending())
    await site.move("old")
    await site.append("old", prompt("Second"), chunk("recent"), ending())

    async def found(store, *words):
        return (await store.search.page(["*"], words, 50, updated_after=0, cursor=""))[0]

    await eventually(lambda: site.redis.client.zscore("relay:{*}:updated", "old"))
    async with Store(site.settings) as store:
        both = await asyncio.gather(found(store, b"archived", b"recent"), found(store, b"archived"))
        assert [each["old"].snippet for each in both] == ["Second recent", "First archived"]
    await site.append("replaced", prompt("Hi"), whole("Elm"), ending(), prompt("No"), whole("Oak"), ending())
    await site.move("replaced")
    await eventually(lambda: site.redis.client.zscore("relay:{*}:updated", "replaced"))
    async with Store(site.settings) as store:
        assert [list(await found(store, word)) for word in (b"elm", b"oak")] == [[], ["replaced"]]
    place.path.rename(place.path.with_name("unmounted"))
    async with Store(site.settings) as store:
        with pytest.raises(RelayError, match="archive"):
            await found(store, b"archived")
    await site.store.close()


async def test_what_a_failover_has_undone_is_not_found(relay, redis, session):
    say(relay, session, "Hi", "kept")
    keys = [f"relay:{{{session}}}:{name}" for name in ("log", "state")]
    backup = [redis.client.dump(key) for key in keys]
    say(relay, session, "More", "lost")
    assert matches(relay, session, "lost")
    for key, dumped in zip(keys, backup, strict=True):
        redis.client.restore(key, 0, dumped, replace=True)
    say(relay, session, "More", "instead")
    assert [bool(matches(relay, session, word)) for word in ("kept", "lost", "instead")] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("query", "headers", "cause"),
    [
        ({"search": "x"}, {}, "not 'search'"),
        ({"q": "x" * 201}, {}, "200 characters"),
        ({"q": " ".join("abcdefghijk")}, {}, "10 words"),
        ({"q": "x"}, {"Accept": "text/event-stream"}, "stream takes no"),
    ],
)
def test_the_list_refuses_a_query_that_it_cannot_honour(relay, query, headers, cause):
    response = relay.http.get("/v1/sessions", params=query, headers=headers)
    assert response.status_code == 400
    assert cause in json.loads(response.text)["detail"]

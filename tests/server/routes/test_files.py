"""Uploading a session's files, loading them, and naming them in a prompt."""

import json
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import pytest

from relay import Client
from tests.harness.browser import chromium
from tests.harness.buckets import Folder
from tests.harness.credentials import SECRET, bearer, token
from tests.harness.files import MIB, file_objects, link, noise, upload
from tests.harness.processes import clean_env
from tests.harness.sockets import answer, connect
from tests.harness.streams import frames_of, read
from tests.harness.talking import Chat
from tests.harness.tools import ROOT, need
from tests.harness.waiting import PATIENCE, wait_until

LIMITS = {"max_file_bytes": 3 * MIB, "max_session_file_bytes": 5 * MIB}


@pytest.fixture(scope="module")
def place(module_stack):
    return Folder(module_stack)


@pytest.fixture(scope="module")
def own_redis(module_stack):
    """A Redis has one archive."""
    return module_stack.redis()


@pytest.fixture(scope="module")
def replica(module_stack, own_redis, place):
    return module_stack.relay(own_redis, archive=place.url, jwt_secret=SECRET, pool="a", **LIMITS)


@pytest.fixture(scope="module")
def impatient(module_stack, own_redis, place, replica):
    settings = {"body_timeout": 0.5, "stall_timeout": 0.5}
    return module_stack.relay(own_redis, archive=place.url, jwt_secret=SECRET, **settings)


@pytest.fixture
async def chat(replica, session):
    return await Chat.create(replica, token=token(sub="ann"), sessionId=session)


def begin_upload(relay, session, size, headers=None):
    return connect(
        relay, f"POST /v1/sessions/{session}/files", (headers or bearer()) | {"Content-Length": size}
    )


def refusal(response):
    return response.status_code, response.json()["code"]


@pytest.mark.parametrize("size", [0, 1, MIB, 2 * MIB + 5])
async def test_a_file_comes_back_from_any_replica_as_it_was_sent(chat, impatient, size):
    sent = await chat.request("POST", "/files", {"Content-Type": "image/png"}, content=noise(size))
    file = sent.json()
    assert file == {"id": file["id"], "url": f"/v1/sessions/{chat.session}/files/{file['id']}"}
    got = chat.relay.http.get(file["url"], headers=bearer("read", [chat.session]))
    assert (got.content, got.headers["Content-Type"]) == (noise(size), "image/png")
    head = impatient.http.head(file["url"], headers=bearer("read", [chat.session]))
    assert (head.status_code, head.headers["Content-Length"]) == (200, str(size))


@pytest.mark.parametrize(("given", "charset"), [("", "utf-8"), ("; charset=utf-16", "utf-16")])
async def test_a_text_is_shown_as_utf_8_unless_it_has_named_its_charset(chat, given, charset):
    sent = await chat.request("POST", "/files", {"Content-Type": f"text/plain{given}"}, content=b"a")
    got = chat.relay.http.get(sent.json()["url"], headers=bearer("read", [chat.session]))
    assert got.headers["Content-Type"] == f"text/plain; charset={charset}"


async def test_a_player_can_ask_for_a_range(chat):
    url = await upload(chat, content := noise(2 * MIB + 5))
    for asked, wanted in {f"{MIB - 2}-{MIB + 2}": slice(MIB - 2, MIB + 3), "-7": slice(-7, None)}.items():
        got = chat.relay.http.get(url, headers=bearer() | {"Range": f"bytes={asked}"})
        assert (got.status_code, got.content) == (206, content[wanted])
    assert got.headers["Content-Range"] == f"bytes {2 * MIB - 2}-{2 * MIB + 4}/{2 * MIB + 5}"
    for ignored in ("bytes=9999999-", "bytes=0-1,5-6", "bytes=-"):
        assert chat.relay.http.get(url, headers=bearer() | {"Range": ignored}).content == content


@pytest.mark.parametrize(
    ("header", "query", "name"),
    [
        ('attachment; filename="Q3; report.pdf"', "", "Q3; report.pdf"),
        ("attachment; filename*=UTF-8''%E2%82%AC.pdf; filename=e.pdf", "", "€.pdf"),
        ('attachment; filename="Zoë.pdf"', "", "Zoë.pdf"),
        ("attachment; filename=other", '../a"\r\nSet-Cookie: b=c', 'a"  Set-Cookie: b=c'),
        ("attachment", "..", "file"),
    ],
)
async def test_a_name_stays_text(chat, header, query, name):
    headers = {"Content-Disposition": header.encode()}
    sent = await chat.request("POST", "/files", headers, content=b"x", params={"name": query})
    got = chat.relay.http.get(sent.json()["url"], headers=bearer())
    assert got.headers["Content-Disposition"] == f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    assert "Set-Cookie" not in got.headers


async def test_what_is_no_file_is_refused(chat, place):
    for media_type in ("multipart/form-data; boundary=x", "image/png, text/html", "png"):
        sent = await chat.request("POST", "/files", {"Content-Type": media_type}, content=b"x")
        assert refusal(sent) == (400, "bad_request")
    assert refusal(await chat.request("POST", "/files", params={"name": "n" * 256})) == (400, "bad_request")
    assert file_objects(place, chat.session) == []


async def test_a_file_over_the_limit_is_refused_before_it_is_read(chat, place):
    with begin_upload(chat.relay, chat.session, 3 * MIB + 1) as sock:
        refused = answer(sock)
    assert refused.status == 413 and "--max-file-bytes" in refused.document["detail"]

    unsized = iter([noise(3 * MIB), b"x"])
    sent = chat.relay.http.post(f"/v1/sessions/{chat.session}/files", content=unsized, headers=bearer())
    assert refusal(sent) == (413, "too_large")
    assert file_objects(place, chat.session) == []


async def test_a_session_takes_no_more_than_its_share_even_from_uploads_that_race(chat, place):
    await upload(chat, noise(3 * MIB))
    with begin_upload(chat.relay, chat.session, 2 * MIB + 1) as sock:
        refused = answer(sock).document
    assert refused["code"] == "files_full" and "--max-session-file-bytes" in refused["detail"]

    with begin_upload(chat.relay, chat.session, 2 * MIB) as slow:
        slow.sendall(noise(MIB))
        wait_until(lambda: len(file_objects(place, chat.session)) == 5)
        await upload(chat, noise(MIB))
        slow.sendall(noise(MIB))
        assert answer(slow).document["code"] == "files_full"
    assert len(file_objects(place, chat.session)) == 6


async def test_an_upload_that_is_cut_or_stalls_leaves_nothing(chat, place, impatient):
    with begin_upload(chat.relay, chat.session, 2 * MIB) as sock:
        sock.sendall(noise(MIB + 5))
        wait_until(lambda: file_objects(place, chat.session))
    wait_until(lambda: not file_objects(place, chat.session))

    with begin_upload(impatient, chat.session, 2 * MIB) as sock:
        sock.sendall(noise(MIB + 5))
        assert answer(sock).document["code"] == "too_slow"
    assert file_objects(place, chat.session) == []


async def test_a_deleted_session_takes_its_files_along_even_one_that_is_on_its_way(chat, place):
    url = await upload(chat, b"private")
    signed = chat.relay.http.get(f"{url}/signed-url", headers=bearer()).json()["url"]
    with begin_upload(chat.relay, chat.session, MIB + 5) as sock:
        sock.sendall(noise(MIB))
        wait_until(lambda: len(file_objects(place, chat.session)) == 3)
        assert (await chat.request("DELETE", "")).status_code == 204
        assert refusal(chat.relay.http.get(signed)) == (410, "deleted")
        wait_until(lambda: not file_objects(place, chat.session))
        sock.sendall(b"12345")
        assert answer(sock).status == 410
    assert file_objects(place, chat.session) == []


async def test_a_closed_session_keeps_its_files_and_takes_no_more(chat):
    url = await upload(chat, b"kept")
    await chat.must("close")
    assert refusal(await chat.request("POST", "/files", content=b"x")) == (409, "closed")
    assert chat.relay.http.get(url, headers=bearer()).content == b"kept"
    assert refusal(await Chat(chat.relay, "missing", token()).request("POST", "/files")) == (404, "not_found")


async def test_with_no_archive_the_route_says_what_to_set(relay, session):
    refused = relay.http.post(f"/v1/ai-sdk/a/{session}/files", content=b"x").json()
    assert refused["code"] == "no_archive" and "--archive" in refused["detail"]
    assert relay.http.get(f"/v1/sessions/{session}").status_code == 404


async def test_a_signed_url_loads_one_file_on_any_replica_for_a_while(chat, impatient):
    url, other = await upload(chat, b"private"), await upload(chat, b"other")
    http = impatient.http
    signed = chat.relay.http.get(f"{url}/signed-url", headers=bearer("read")).json()["url"]
    query = httpx.URL(signed).params
    assert http.get(signed).content == b"private"
    assert 0 < int(query["expires"]) - time.time() <= 600
    for path, changed in (
        (other, query),
        (f"{url}/signed-url", query),
        (f"/v1/sessions/{chat.session}", query),
        (url.replace(chat.session, "another"), query),
        (url, query.set("expires", int(query["expires"]) + 1)),
        (url, query.set("expires", "soon")),
        (url, query.set("signature", "é")),
        (url, query.remove("signature")),
    ):
        assert http.get(path, params=changed).status_code == 401

    # A token that is about to expire may do so before it is seen.
    brief = wait_until(lambda: http.get(f"{url}/signed-url", headers=bearer(ttl=1)).json().get("url"))
    wait_until(lambda: http.get(brief).status_code == 401)


async def test_another_user_gets_nothing_of_a_file(chat, session):
    url, bob = await upload(chat, b"private"), token(sessions=[f"bob-{session}"], sub="bob")
    own = await Chat.create(chat.relay, token=bob, sessionId=f"bob-{session}")
    as_own, headers = url.replace(chat.session, own.session), {"Authorization": f"Bearer {bob}"}
    for path, status in (
        (url, 403),
        (f"{url}/signed-url", 403),
        (as_own, 404),
        (f"{as_own}/signed-url", 404),
    ):
        assert chat.relay.http.get(path, headers=headers).status_code == status
    for named in (url, as_own):
        assert refusal(await own.post("prompt", prompt=[link(named)])) == (422, "unknown_file")
    assert await own.frames() == []


async def test_a_token_for_other_agents_cannot_upload(replica, session):
    chat = await Chat.create(replica, "support", token(), sessionId=session)
    refused = await chat.through(replica, token(agents=["sales"])).request("POST", "/files", content=b"x")
    assert refusal(refused) == (403, "forbidden")


async def test_the_log_keeps_a_link_with_the_files_name_and_type(chat):
    url = await upload(chat, b"private", "notes.md", "text/markdown")
    sent = [
        link(url),
        link(f"https://example.com/relay{url}?expires=1&signature=0", name="Mine", mimeType="text/plain"),
        link(url[1:], name="file"),
        link("https://example.com/a.pdf"),
    ]
    await chat.prompt(sent)
    known = {"name": "notes.md", "mimeType": "text/markdown"}
    [frame] = await chat.frames()
    assert frame["params"]["prompt"] == [sent[0] | known, sent[1], sent[2] | known, sent[3]]


async def test_a_prompt_cannot_name_too_much_or_put_a_token_in_the_log(chat):
    large, small = await upload(chat, noise(3 * MIB)), await upload(chat, b"x")
    for prompt in ([link(large)] * 2 + [link(small)], [link(small)] * 101):
        assert refusal(await chat.post("prompt", prompt=prompt)) == (413, "too_large")
    with_token = [link(f"{small}?access_token={token()}")]
    assert refusal(await chat.post("prompt", prompt=with_token)) == (400, "bad_request")


@pytest.mark.parametrize("protocol", ["ai-sdk", "ag-ui"])
def test_a_chat_can_have_a_file_before_its_first_message(replica, session, protocol):
    ann, one = bearer("read prompt", ["ann:*"]), f"/v1/sessions/ann:{session}"
    sent = replica.http.post(f"/v1/{protocol}/a/{session}/files?name=a.pdf", content=b"%PDF-", headers=ann)
    url = sent.json()["url"]
    assert url.startswith(f"{one}/files/")
    assert replica.http.get(one, headers=ann).json()["expiresAt"]
    assert replica.http.get(f"/v1/ai-sdk/a/{session}/messages", headers=ann).is_success
    assert refusal(replica.http.post(f"/v1/{protocol}/b/{session}/files", headers=ann)) == (
        404,
        "unknown_pool",
    )

    source = {"type": "url", "value": url, "mimeType": "application/pdf"}
    message = {
        "id": "m",
        "role": "user",
        "parts": [{"type": "file", "url": url, "mediaType": "application/pdf"}],
        "content": [{"type": "document", "source": source}],
    }
    body = {"id": session, "threadId": session, "runId": "r", "messages": [message]}
    with replica.http.stream("POST", f"/v1/{protocol}/a", json=body, headers=ann) as response:
        assert response.status_code == 200
    prompt = frames_of(read(replica, f"ann:{session}", ann))[0]["params"]["prompt"]
    assert prompt == [link(url, name="a.pdf", mimeType="application/pdf")]
    assert replica.http.get(one, headers=ann).json()["expiresAt"] is None


async def test_an_upload_is_audited_without_its_name(chat):
    url = await upload(chat, b"12345", "secret plans.txt")
    lines = [json.loads(line) for line in chat.relay.output().splitlines() if '"event": "upload"' in line]
    [line] = [each for each in lines if each["session"] == chat.session]
    assert (line["subject"], line["file"], line["bytes"]) == ("ann", url.rpartition("/")[2], 5)
    assert "secret plans" not in chat.relay.output()


async def test_a_damaged_part_is_never_served(chat, place):
    url = await upload(chat, noise(2 * MIB))
    first, second, _ = file_objects(place, chat.session)
    (place.path / second).write_bytes(bytes(MIB))
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        chat.relay.http.get(url, headers=bearer())
    (place.path / first).unlink()
    assert refusal(chat.relay.http.get(url, headers=bearer())) == (500, "archive_damaged")


async def test_a_download_that_stalls_is_cut(chat, impatient):
    url = await upload(chat, noise(3 * MIB))
    with connect(impatient, f"GET {url}", bearer(), narrow=True):
        wait_until(lambda: "--stall-timeout" in impatient.output())


async def test_the_python_client_uploads_and_signs(chat):
    async with Client(chat.relay.url, token=token()) as client:
        file = await client.upload_file(chat.session, b"a,b", name="é.csv", media_type="text/csv")
        got = chat.relay.http.get((await client.signed_url(file["url"]))["url"])
    assert (got.content, got.headers["Content-Type"]) == (b"a,b", "text/csv")
    assert got.headers["Content-Disposition"].endswith("%C3%A9.csv")


def test_the_manuals_example_runs(replica):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/files.md").read_text(), re.DOTALL)
    env = clean_env(RELAY_URL=replica.url, RELAY_TOKEN=token())
    signed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=PATIENCE)
    assert replica.http.get(signed.strip()).text == "Buy milk"


def test_the_javascript_client_uploads_and_signs(replica, session):
    script = f"""
        import {{ Relay }} from {json.dumps((ROOT / "relay/server/web/client.js").as_uri())};
        const relay = new Relay("{replica.url}", {{ token: "{token(sessions=["ann:*"])}" }});
        const file = new File(["a,b"], "é.csv", {{ type: "text/csv" }});
        const first = await relay.uploadFile("{session}", file, {{ agent: "a" }});
        const second = await relay.uploadFile("ann:{session}", new Blob(["c"]));
        for (const {{ url }} of [first, second]) {{
          const got = await fetch((await relay.signedUrl(url)).url);
          const headers = ["content-type", "content-disposition"].map((name) => got.headers.get(name));
          console.log(await got.text(), ...headers);
        }}
    """
    command = [need("node"), "--input-type=module", "-e", script]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE).splitlines() == [
        "a,b text/csv attachment; filename*=UTF-8''%C3%A9.csv",
        "c application/octet-stream attachment; filename*=UTF-8''file",
    ]


async def test_a_browser_shows_an_image_and_runs_no_file(chat):
    script = "localStorage.ran = 'yes'"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"><script>{script}</script></svg>'
    html = f"<p>Hi</p><script>{script}</script>"

    async def signed(content, media_type):
        url = await upload(chat, content.encode(), media_type=media_type)
        return chat.relay.url + chat.relay.http.get(f"{url}/signed-url", headers=bearer()).json()["url"]

    async def shown_in_place(route):
        """Stands for a proxy that drops the header which makes the file a download."""
        response = await route.fetch()
        kept = {name: value for name, value in response.headers.items() if name != "content-disposition"}
        await route.fulfill(response=response, headers=kept)

    pages = [await signed(html, "text/html"), await signed(svg, "image/svg+xml")]
    async with chromium() as browser:
        page = await browser.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        await page.goto(f"{chat.relay.url}/healthz")
        width = "async url => { const i = new Image(); i.src = url; await i.decode(); return i.width }"
        assert await page.evaluate(width, pages[1]) == 7
        load = "url => import(url).then(() => 'loaded', () => 'refused')"
        assert await page.evaluate(load, await signed(script, "text/javascript")) == "refused"
        for url in pages:
            async with page.expect_download():
                await page.evaluate("url => { location = url }", url)
        await page.route("**/files/*", shown_in_place)
        for url in pages:
            await page.goto(url)
            assert await page.evaluate("origin") == "null"
        await page.goto(await signed(html, "text/plain"))
        assert await page.evaluate("document.body.textContent") == html
        await page.goto(f"{chat.relay.url}/healthz")
        assert await page.evaluate("localStorage.ran") is None


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_a_thousand_uploads_and_stalled_downloads_fit_in_memory(stack, own_redis, place, session):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    relay = stack.relay(own_redis, archive=place.url, jwt_secret=SECRET, no_audit=True)
    chat = await Chat.create(relay, token=token(), sessionId=session)
    url = await upload(chat, content := noise(50 * MIB))
    users, start = [bearer(sub=f"user-{number}") for number in range(10)], content[: MIB - 1]

    def begin(number):
        sock = begin_upload(relay, session, 50 * MIB, users[number % 10])
        sock.sendall(start)
        return sock

    with ThreadPoolExecutor(50) as threads:
        uploads = [stack.enter_context(sock) for sock in threads.map(begin, range(1000))]
    assert answer(uploads[-1]).document["code"] == "overloaded"
    downloads = [
        stack.enter_context(connect(relay, f"GET {url}", users[number % 10], narrow=True))
        for number in range(100)
    ]
    assert {sock.recv(12) for sock in downloads} == {b"HTTP/1.1 200"}
    assert relay.http.get(url, headers=bearer()).content == content

    with open(f"/proc/{relay.pid}/status") as status:
        [peak] = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
    print(f"Peak resident memory: {peak / MIB:.0f} MiB")
    assert peak < 300 * MIB

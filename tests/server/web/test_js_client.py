"""The JavaScript client in Node: its own tests (in js/), its package and its declarations."""

import json
import re
import shutil
import subprocess

import pytest

from tests.harness import transcripts
from tests.harness.browser import SECRET, install_client
from tests.harness.processes import clean_env
from tests.harness.streams import append, chunk, ending, texts_of
from tests.harness.streams import read as read_events
from tests.harness.tools import ROOT, missing, need, npm_package
from tests.harness.waiting import PATIENCE

PRINT_CONVERSATION = """
const [client, url, session, compact] = process.argv.slice(1);
const { Relay, emptyConversation, reduce } = await import(client);
let conversation = emptyConversation;
for await (const event of new Relay(url).follow(session, { until: "now", compact })) {
  conversation = reduce(conversation, event);
}
console.log(JSON.stringify(conversation));
"""


def node(*words, cwd=None, **env):
    command = [need("node"), *map(str, words)]
    done = subprocess.run(
        command, cwd=cwd, env=clean_env(**env), capture_output=True, text=True, timeout=PATIENCE * 3
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conversation_by(client, relay, session, *, compact="false", cwd=None):
    words = ["--input-type=module", "-e", PRINT_CONVERSATION, client, relay.url, session, compact]
    return json.loads(node(*words, cwd=cwd))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    install_client(folder)
    return folder


def test_reducer():
    node(ROOT / "tests/server/web/js/conversation.test.mjs")


@pytest.mark.slow
def test_client_through_trouble(stack, redis):
    relay = stack.relay(redis, jwt_secret=SECRET)
    node(ROOT / "tests/server/web/js/relay.test.mjs", RELAY_TEST_URL=relay.url, RELAY_TEST_SECRET=SECRET)


@pytest.mark.slow
def test_pauses_between_streams():
    node(ROOT / "tests/server/web/js/pauses.test.mjs")


def test_the_viewers_pacing():
    node(ROOT / "tests/server/web/js/pacing.test.mjs")


def test_resuming_fetch_throws_a_refusal_as_a_sentence():
    node(ROOT / "tests/server/web/js/resuming.test.mjs")


def test_the_bundle_is_up_to_date(tmp_path):
    if not (ROOT / "relay/server/web/node_modules/esbuild").exists():
        missing("esbuild")
    subprocess.run([ROOT / "scripts/bundle-client.sh", fresh := tmp_path / "client.js"], check=True)
    is_current = fresh.read_bytes() == (ROOT / "relay/server/web/client.js").read_bytes()
    assert is_current, "run scripts/bundle-client.sh"


def test_served_client_is_one_file_that_works_on_its_own(relay, session, tmp_path):
    saved = tmp_path / "client.mjs"
    saved.write_bytes(relay.http.get("/client.js").content)
    append(relay, session, chunk("Hello, "), chunk("world"), ending())
    assert conversation_by(saved, relay, session)["items"][0]["text"] == "Hello, world"
    assert "Permission is hereby granted" in saved.read_text()
    declared = re.findall(
        r"^export (?:class|const|function) (\w+)", (ROOT / "relay/server/web/client.d.ts").read_text(), re.M
    )
    exported = node("-e", "import(process.argv[1]).then((all) => console.log(...Object.keys(all)))", saved)
    assert exported.split() == sorted(declared)


def test_package_has_the_parser_with_its_licence_and_no_viewer(project, relay, session):
    append(relay, session, chunk("Hello"), ending())
    assert conversation_by("acp-relay-client", relay, session, cwd=project)["stopReason"] == "end_turn"
    package = project / "node_modules/acp-relay-client"
    assert "Permission is hereby granted" in (package / "client.js").read_text()
    assert not (package / "viewer").exists()


def test_declarations_take_right_use_and_refuse_wrong_use(project):
    shutil.copy(ROOT / "tests/server/web/js/usage.mts", project)
    options = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "--skipDefaultLibCheck"]
    node(npm_package("typescript") / "bin/tsc", *options, "usage.mts", cwd=project)


@transcripts.each()
def test_real_agents_words_are_all_there_with_or_without_compaction(project, relay, session, transcript):
    append(relay, session, *transcripts.frames(transcript))
    whole, compacted = (
        conversation_by("acp-relay-client", relay, session, compact=compact, cwd=project)["items"]
        for compact in ("false", "true")
    )
    assert [item | {"key": ""} for item in whole] == [item | {"key": ""} for item in compacted]
    said = "".join(item["text"] for item in whole if item["type"] == "agent")
    assert said == ("".join(texts_of(read_events(relay, session))) or said)
    assert {"ending"} < {item["type"] for item in whole}

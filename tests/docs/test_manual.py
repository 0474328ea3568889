"""The manual's examples run as they are written, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from relay.protocol.turns import TRANSITIONS
from tests.harness.processes import clean_env
from tests.harness.streams import chunk, ending, frames_of, lines, prompt, read, texts_of
from tests.harness.tools import ROOT, need, npm_package
from tests.harness.waiting import PATIENCE

INDEX = ROOT / "docs/README.md"


def project_files():
    """Found without git, which a source archive lacks."""
    made = {line.strip("/") for line in (ROOT / ".gitignore").read_text().split()} | {".git"}
    for folder, folders, names in os.walk(ROOT):
        here = Path(folder)
        folders[:] = [name for name in folders if not any(map((here / name).match, made))]
        yield from (here / name for name in names if name != ".git")


FILES = sorted(project_files())
PAGES = [path for path in FILES if path.suffix == ".md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def fresh(stack):
    redis = stack.redis()
    return redis, stack.relay(redis)


@pytest.fixture
def run(fresh, tmp_path):
    need("curl")
    redis, relay = fresh
    path = os.pathsep.join([str(Path(sys.executable).parent), str(tmp_path), os.environ["PATH"]])
    env = clean_env(RELAY_URL=relay.url, RELAY_REDIS=redis.url, PATH=path)

    def run(*command, **options):
        command = [word.replace("127.0.0.1:8750", f"127.0.0.1:{relay.port}") for word in command]
        done = subprocess.run(
            command, capture_output=True, env=env, cwd=tmp_path, timeout=PATIENCE, **options
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.mark.slow
def test_the_readme_and_the_pages_on_reading(fresh, run):
    shown = run("bash", "-ec", blocks("README.md", "sh")[2])
    assert '"text":"Hello"' in shown and "event: turn_end" in shown
    run(sys.executable, "-c", *blocks("README.md", "python"))
    assert texts_of(read(fresh[1], "hello-python")) == ["Hello, ", "world"]
    assert run(sys.executable, "-c", *blocks("docs/how-to/read.md", "python")) == "Hello"
    assert "Agent: Hello\n" in run("bash", "-ec", *blocks("docs/how-to/read.md", "sh"))

    fresh[1].http.post("/v1/sessions/ann:trip/frames", json=[prompt("To Lisbon"), chunk("Take the tram.")])
    for command, language in ((("bash", "-ec"), "sh"), ((sys.executable, "-c"), "python")):
        assert "To Lisbon Take the tram." in run(*command, *blocks("docs/how-to/search.md", language))


@pytest.mark.slow
def test_every_way_of_publishing(fresh, run, tmp_path):
    page = "docs/how-to/publish.md"
    for code in blocks(page, "python"):
        run(sys.executable, "-c", code)
    for code in blocks(page, "sh"):
        run("bash", "-o", "pipefail", "-ec", code)
    (tmp_path / "node_modules").symlink_to(npm_package("redis").parent)
    run(need("node"), "--input-type=module", "-e", *blocks(page, "js"))

    (tmp_path / "said").write_bytes(lines([chunk("Hello"), ending()]))
    (tmp_path / "my-agent").write_text("#!/bin/sh\nread -r prompt\ncat said\n")
    (tmp_path / "my-agent").chmod(0o755)
    [editor] = json.loads(*blocks(page, "json"))["agent_servers"].values()
    run(editor["command"], *editor["args"], input=lines([prompt("Hi"), b""]))

    for session in ("from-python", "from-a-thread", "from-curl", "from-a-pipe", "from-node", "laptop-s"):
        events = read(fresh[1], session)
        assert (texts_of(events), frames_of(events)[-1]["result"]) == (["Hello"], {"stopReason": "end_turn"})


def test_the_settings_page_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/settings_page.py"], text=True)
    assert made == (ROOT / "docs/reference/settings.md").read_text()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield Path(os.path.normpath(page.parent / path)) if path else page, anchor


def leads_somewhere(target, anchor):
    if not (anchor and target.is_file()):
        return target.exists() and not anchor
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_the_index_links_to_every_page():
    listed = {target for target, _ in links(INDEX)}
    assert set(INDEX.parent.rglob("*.md")) - listed == {INDEX}


def test_every_page_that_a_file_names_exists():
    """Comments, messages and the chart name pages by their path from the root."""
    named = {
        (str(file.relative_to(ROOT)), path, anchor)
        for file in FILES
        for path, anchor in re.findall(
            r"(?<![\w-])(docs/[\w/-]+\.(?:md|svg|png))(?:#([\w-]+))?", file.read_text(errors="replace")
        )
    }
    assert named
    assert [each for each in named if not leads_somewhere(ROOT / each[1], each[2])] == []


def test_the_architecture_page_draws_every_phase_and_transition():
    page = (ROOT / "docs/architecture.md").read_text()
    diagram = page.split("## A turn's phases")[1].split("```")[1]
    transitions = {name for moves in TRANSITIONS.values() for name in moves}
    assert set(re.findall("[a-z]+", diagram)) - {"from", "or", "back", "to"} == {*TRANSITIONS, *transitions}

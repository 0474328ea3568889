"""What the JavaScript client makes of frames."""

import json
import subprocess

from tests.harness.tools import ROOT, need
from tests.harness.waiting import PATIENCE

_REDUCE = """
import { readFileSync } from "node:fs";
import { emptyConversation, reduce } from "./relay/server/web/client.js";
const conversations = JSON.parse(readFileSync(0)).map((frames) => {
  const events = frames.map((frame, at) => ({ type: "frame", id: `${at + 1}`, offset: at + 1, frame }));
  return events.reduce(reduce, emptyConversation);
});
console.log(JSON.stringify(conversations));
"""


def reduced(logs):
    """A conversation for each list of frames, whose offsets count from 1."""
    command = [need("node"), "--input-type=module", "-e", _REDUCE]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(logs).encode(), cwd=ROOT, timeout=PATIENCE)
    )

"""The results of many sessions' appends share one response, so no user's input may spoil it."""

import pytest

from relay.protocol import jsontext
from relay.protocol.writes.appends import Ack
from relay.protocol.writes.batched_appends import AppendResult, AppendResults, decode_results


@pytest.mark.parametrize("number", ["1", "9" * 5000, "1e999"], ids=["small", "long", "infinite"])
@pytest.mark.parametrize("text", ["Hi", "\\ud83d"])
def test_a_claim_has_its_prompt_or_none_and_its_result_can_always_be_read(text, number):
    prompt = jsontext.loads(f'{{"prompt":[{{"type":"text","text":"{text}","n":{number}}}]}}')
    body = jsontext.dumps(AppendResults([AppendResult.of(Ack(7, 7, prompt=prompt))]))
    ack = decode_results(body).results[0].as_ack()
    assert (ack.turn, ack.prompt and ack.prompt["prompt"][0]["text"]) == (7, "Hi" if text == "Hi" else None)

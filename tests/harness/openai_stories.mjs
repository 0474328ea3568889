// OpenAI's SDK and Agents SDK for Node, against the agent of shop.py. The arguments are the `base_url` of two
// replicas, the pool, and a folder.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import * as agents from "@openai/agents";
import OpenAI from "openai";
import { z } from "zod";

const [url, otherUrl, model, folder] = process.argv.slice(2);
const [client, other] = [url, otherUrl].map((baseURL) => new OpenAI({ baseURL, apiKey: "not-a-key" }));

async function all(events) {
  const found = [];
  for await (const event of await events) found.push(event);
  return found;
}

const first = await client.responses.create({ model, input: "one" });
const stream = client.responses.stream({ model, input: "two", previous_response_id: first.id });
assert.equal((await stream.finalResponse()).output_text, "one > two");
const branch = await client.responses.create({ input: "other", previous_response_id: first.id });
assert.equal(branch.output_text, "one > other");

// This answer has reasoning, a tool of the agent and text.
const live = await all(client.responses.create({ model, input: "use basket", stream: true, background: true }));
const { id, output } = live.at(-1).response;
assert.deepEqual(output.map((item) => item.type), ["reasoning", "mcp_call", "message"]);
for (const { sequence_number } of live) {
  const rest = await all(other.responses.retrieve(id, { stream: true, starting_after: sequence_number }));
  assert.deepEqual(rest, live.slice(sequence_number + 1));
}
const resumed = other.responses.stream({ response_id: id, starting_after: 3 });
assert.equal((await resumed.finalResponse()).output_text, "It gave one more.");

const counting = await client.responses.create({ model, input: `count ${folder}/never`, background: true });
assert.equal((await other.responses.cancel(counting.id)).status, "cancelled");
assert.equal((await client.responses.stream({ model, input: "fail" }).finalResponse()).status, "failed");
await assert.rejects(client.responses.create({ model, input: "Hi", store: false }), { status: 400, param: "store" });

agents.setTracingDisabled(true);
agents.setDefaultOpenAIClient(client);
for (const stream of [false, true]) {
  const asked = [];
  const execute = ({ item }) => (asked.push(item), "sun");
  const weather = agents.tool({ name: "weather", description: "", parameters: z.object({ item: z.string() }), execute });
  const own = agents.hostedMcpTool({ serverLabel: model, serverUrl: url, requireApproval: "always" });
  const agent = new agents.Agent({ name: "Shop", instructions: "Be brief", model, tools: [weather, own] });
  async function run(input) {
    const result = await agents.run(agent, input, { stream });
    await result.completed;
    return result;
  }
  assert.deepEqual([(await run("use weather")).finalOutput, asked], ["It gave sun.", ["tea"]]);

  const paused = await run(`refund ${folder}/${stream} 1`);
  paused.state.approve(paused.interruptions[0]);
  assert.equal((await run(paused.state)).finalOutput, "Done.");
  assert.equal(readFileSync(`${folder}/${stream}`, "utf8"), "refunded\n");
}
console.log("All stories have passed.");

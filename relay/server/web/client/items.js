// How messages and tool calls grow. Each function returns a new list, and shares the items it left alone.

import { blocksIn, objectsIn, stringOr } from "./frames.js";

const isText = (block) => block?.type === "text" && typeof block.text === "string";

/** `fields` say what the message is: its type, key and messageId. */
function message(fields, content) {
  // Joined with +, which does not copy a long text for each chunk.
  const text = content
    .filter(isText)
    .reduce((all, block) => (all ? `${all}\n\n${block.text}` : block.text), "");
  return { ...fields, content, text };
}

function addChunk(items, fields, content) {
  return blocksIn(content).reduce((grown, block) => addBlock(grown, fields, block), items);
}

function addBlock(items, fields, block) {
  // Neither a sub-agent nor an update of an unknown kind may split a sentence.
  const last = items.findLastIndex((item) => item.type !== "update" && item.child === undefined);
  if (fields.type === "user" && echoes(block, items[last])) return items;
  const same = (item) => item?.type === fields.type && item.messageId === fields.messageId && !item.prompt;
  const index = fields.messageId === null ? (same(items[last]) ? last : -1) : findInTurn(items, same);
  if (index < 0) return [...items, message(fields, [block])];
  const { content } = items[index];
  const tail = content.at(-1);
  const joins = isText(tail) && isText(block);
  const grown = joins ? content.with(-1, { ...tail, text: tail.text + block.text }) : [...content, block];
  return items.with(index, message(items[index], grown));
}

/** Some agents say the prompt back. */
function echoes(block, item) {
  if (!item?.prompt) return false;
  return isText(block)
    ? item.text.includes(block.text)
    : item.content.some(({ type }) => type === block.type);
}

/** ACP v2 sends whole messages, which replace those of the same id. The first user message is the prompt. */
function putMessage(items, fields, content) {
  const { type, messageId } = fields;
  let index =
    messageId === null ? -1 : items.findLastIndex((i) => i.type === type && i.messageId === messageId);
  if (index < 0 && type === "user")
    index = findInTurn(items, (item) => item.prompt && item.messageId === null);
  if (index < 0) return [...items, message(fields, blocksIn(content))];
  const old = items[index];
  return items.with(
    index,
    message({ ...old, messageId }, content === undefined ? old.content : blocksIn(content)),
  );
}

/** `child` is the sub-agent that makes the call, if one does. Each agent has call ids of its own. */
function putTool(items, key, update, child) {
  const toolCallId = stringOr(update.toolCallId, JSON.stringify(update.toolCallId ?? null));
  const same = (item) => item.type === "tool" && item.toolCallId === toolCallId && item.child === child;
  // Agents reuse ids, even within a turn, but a call may also finish after its turn.
  const starts = update.sessionUpdate === "tool_call";
  let index = starts ? findInTurn(items, same) : items.findLastIndex(same);
  if (starts && ["completed", "failed", "cancelled"].includes(items[index]?.status)) index = -1;
  const blank = {
    type: "tool",
    key,
    toolCallId,
    title: "",
    kind: "other",
    status: "pending",
    content: [],
    locations: [],
    ...(child !== undefined && { child }),
  };
  const old = items[index] ?? blank;
  const isChunk = update.sessionUpdate === "tool_call_content_chunk";
  const tool = isChunk ? { ...old, content: [...old.content, ...objectsIn([update.content])] } : withMembers(old, update);
  if (!isChunk) tool.title ||= stringOr(update.name, "");
  return index < 0 ? [...items, tool] : items.with(index, tool);
}

function withMembers(old, update) {
  const tool = { ...old };
  for (const name of ["title", "kind", "status"]) tool[name] = stringOr(update[name], tool[name]);
  for (const name of ["content", "locations"]) if (Array.isArray(update[name])) tool[name] = objectsIn(update[name]);
  for (const name of ["rawInput", "rawOutput"]) if (update[name] != null) tool[name] = update[name];
  return tool;
}

/** A sub-agent's update. A chunk of text joins its message, which without an id is that sub-agent's last item. */
function addAside(items, item) {
  const { sessionUpdate: kind, content: theirs } = item.update;
  const idOf = ({ update }) => stringOr(update.messageId, null);
  const isSame = (each) => each?.update?.sessionUpdate === kind && idOf(each) === idOf(item);
  const index = findInTurn(items, (each) => each.child === item.child && (idOf(item) === null || isSame(each)));
  const last = items[index];
  const ours = last?.update?.content;
  if (!(isSame(last) && kind.endsWith("_chunk") && isText(ours) && isText(theirs))) return [...items, item];
  return items.with(index, { ...last, update: { ...last.update, content: { ...ours, text: ours.text + theirs.text } } });
}

/** An agent replaces or withdraws a message, a tool call or a prompt. `runningTurn` is the id of the turn that runs. */
function revise(items, params, { running, turn: runningTurn }, child) {
  const { turn = null, messageId, toolCallId, withdrawn, content } = params ?? {};
  if (withdrawn === true && turn === null && areRanges(params.ranges)) {
    const start = running ? items.findLastIndex((item) => item.type === "ending") + 1 : Infinity;
    const isOutput = (item) => ["agent", "thought", "tool", "update"].includes(item.type);
    const isCovered = (key) => params.ranges.some(([first, last]) => first <= key && key <= last);
    return items.filter((item, index) => !(index >= start && isOutput(item) && isCovered(Number(item.key))));
  }
  const isOfPrompt = params?.prompt === true;
  if (isOfPrompt && child !== undefined) return items;
  const isOfMessage = isOfPrompt || typeof messageId === "string";
  if (isOfMessage ? withdrawn !== true && content == null : typeof toolCallId !== "string") return items;
  if (turn === null ? !running : !(Number.isInteger(turn) && turn > 0)) return items;
  const start =
    turn === null
      ? items.findLastIndex((item) => item.type === "ending") + 1
      : items.findLastIndex((item) => Number(item.key) < turn) + 1;
  const ending = items.findIndex((item, index) => index >= start && item.type === "ending");
  // If the conversation begins after that turn, these items are another turn's.
  if (turn !== null && ![ending < 0 ? runningTurn : items[ending].turn, Number(items[start]?.key)].includes(turn))
    return items;
  const isNamed = (item) => {
    if (isOfPrompt) return item.prompt;
    if (item.child !== child) return false;
    if (!isOfMessage) return item.type === "tool" && item.toolCallId === toolCallId;
    if (item.type !== "update") return ["agent", "thought"].includes(item.type) && item.messageId === messageId;
    return /^agent_(message|thought)(_chunk)?$/.test(item.update.sessionUpdate) && item.update.messageId === messageId;
  };
  const isTarget = (item, index) => index >= start && (ending < 0 || index < ending) && isNamed(item);
  if (isOfPrompt) {
    const first = items.findIndex(isTarget);
    return first < 0 ? items : items.with(first, revisedPrompt(items[first], params));
  }
  if (withdrawn === true && !isOfMessage && params.latest === true) {
    const latest = items.findLastIndex(isTarget); // Agents reuse the ids of their calls.
    return items.filter((_, index) => index !== latest);
  }
  const kinds = new Set();
  return items.flatMap((item, index) => {
    if (!isTarget(item, index)) return [item];
    if (withdrawn === true) return [];
    if (item.type === "update") {
      // A sub-agent's message may have several items. The first gets all of the new content.
      if (kinds.has(item.update.sessionUpdate)) return [];
      kinds.add(item.update.sessionUpdate);
      return [{ ...item, update: { ...item.update, content: blocksIn(content) } }];
    }
    return [isOfMessage ? message(item, blocksIn(content)) : withMembers(item, { ...params, status: null })];
  });
}

/** The item stays even if it is empty, since it stands for the start of its turn. So do the results of a page's tools. */
function revisedPrompt(item, { withdrawn, content, keepFiles }) {
  const isResult = (block) => objectsIn([block._meta?.toolResult]).length > 0;
  const files = keepFiles === true ? item.content.filter((block) => !isText(block) && !isResult(block)) : [];
  const said = withdrawn === true ? [] : [...blocksIn(content), ...files];
  return message({ ...item, revised: true }, [...item.content.filter(isResult), ...said]);
}

/** Whether these are pairs of offsets that follow each other. */
function areRanges(ranges) {
  if (!Array.isArray(ranges) || !ranges.length || !ranges.every((each) => Array.isArray(each) && each.length === 2))
    return false;
  return ranges.flat().every((offset, index, all) => Number.isInteger(offset) && !(offset < all[index - 1]));
}

function findInTurn(items, matches) {
  const index = items.findLastIndex((item) => item.type === "ending" || matches(item));
  return items[index]?.type === "ending" ? -1 : index;
}

export { addAside, addChunk, message, putMessage, putTool, revise };

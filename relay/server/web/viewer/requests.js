// Draws the agent's permission requests and input requests. An answer is shown only once it is in the log,
// so that every tab shows the same.

import { guardButtons } from "./click-guard.js";
import { toolContent } from "./content.js";
import { asText, element, joinWithDots, link, listOf, setChildren } from "./dom.js";
import { filledIn, form } from "./forms.js";
import { markdown } from "./markdown.js";

const ACTIONS = new Map([
  ["accept", "Answered"],
  ["decline", "Declined"],
]);

export function requestView({ id, method, params }) {
  let reply;
  let lastAnswer;
  async function answer(result) {
    if (!mayAnswer()) return;
    lastAnswer = result;
    controls.disabled = true;
    controls.disabled = await reply(id, result);
  }
  let ask = unknown(method, params);
  if (method === "session/request_permission") ask = permission(params ?? {}, answer);
  if (method === "elicitation/create") ask = elicitation(params ?? {}, answer);
  const controls = element("fieldset", {}, ask.controls);
  const waiting = element("p.hint", {}, "Waiting for an answer from someone else.");
  const mayAnswer = guardButtons(controls);
  const [title, outcome] = [element("span.title"), element("span.outcome")];
  const asker = params?._meta?.relay?.child === true && element("span.kind", {}, "sub-agent");
  const head = element("header", {}, element("span.name", {}, ask.name), asker, title, outcome);
  const node = element("section.request", { ariaLabel: ask.name });
  let shown = [];
  function updateControls({ path, actions }, item) {
    const { open, result } = item;
    if (!open && shown[0] === item) return;
    reply = actions?.reply;
    const tool = path.toolBefore(item, ask.toolCallId);
    const state = [item, reply, tool];
    if (state.every((part, index) => part === shown[index])) return;
    [shown, view.tool] = [state, tool];
    const about = ask.about(tool);
    const by = asText(result?._meta?.relay?.sub);
    title.textContent = about.title;
    outcome.textContent = open ? "" : joinWithDots(result ? ask.outcome(result) : "Not answered", by);
    node.classList.toggle("open", open);
    setChildren(controls, [(reply && ask.controls) || waiting]);
    setChildren(node, [head, ...(open ? [...about.details, controls] : (ask.answers?.(result, lastAnswer) ?? []))]);
  }
  /** `tool` is the call that the request is about, if that is known. */
  const view = { node, updateControls, tool: undefined };
  return view;
}

/** In ACP v2 a request's subject may also be a command, of an unknown type, or absent. */
function toolCallIn(toolCall, subject) {
  if (subject?.type !== "command") return toolCall ?? subject?.toolCall ?? { rawInput: subject };
  const { toolCallId = toolCall?.toolCallId, command, cwd } = subject;
  return { ...toolCall, toolCallId, title: command, rawInput: command, locations: [{ path: cwd }] };
}

function permission({ toolCall, subject, title, description, options }, answer) {
  const asked = toolCallIn(toolCall, subject);
  // A request may give only its tool call's id, so the rest comes from the `known` call.
  function about(known) {
    const given = Object.entries(asked).filter(([, value]) => value != null);
    const tool = { ...known, ...Object.fromEntries(given) };
    return {
      title: asText(title ?? (tool.title || tool.toolCallId)),
      details: [...(description ? [markdown(asText(description))] : []), ...toolContent(tool)],
    };
  }
  const offered = listOf(options);
  const nameOf = (option) => asText(option.name ?? option.optionId);
  const button = (option) =>
    element(
      option.kind === "allow_once" ? "button.primary" : "button",
      { onclick: () => answer({ outcome: { outcome: "selected", optionId: option.optionId } }) },
      nameOf(option),
    );
  return {
    name: "Permission",
    toolCallId: asked.toolCallId,
    about,
    controls: element("div.actions", {}, offered.map(button)),
    outcome({ outcome }) {
      const chosen = offered.find((option) => option.optionId === outcome?.optionId);
      return chosen ? nameOf(chosen) : "Cancelled";
    },
  };
}

function elicitation({ message, url, requestedSchema }, answer) {
  const text = asText(message);
  const [title] = text.split("\n", 1);
  const rest = text.slice(title.length).trim();
  const details = [rest && markdown(rest), url && element("p", {}, link(url, asText(url)))].filter(Boolean);
  const { node, entered } = form(requestedSchema, answer);
  /** If the request has closed without the user's answer, what they had entered stays, so that they can copy it. */
  function answers(result, own) {
    const counted = result?.content ? [filledIn(requestedSchema, result.content)] : [];
    const isOwn = own && own.action === result?.action && asText(own.content) === asText(result.content);
    if (isOwn || !entered()) return counted;
    const note = element("p.problem", {}, "This question closed before your answer arrived. You had entered:");
    return [...counted, element("div.unsent", {}, note, filledIn(requestedSchema, entered()))];
  }
  return {
    name: "Question",
    about: () => ({ title, details }),
    controls: node,
    answers,
    outcome: ({ action }) => ACTIONS.get(action) ?? "Cancelled",
  };
}

function unknown(method, params) {
  return {
    name: "Request",
    about: () => ({ title: method, details: [element("pre", {}, asText(params))] }),
    outcome: () => "Answered",
  };
}

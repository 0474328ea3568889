// What the agent asks: a permission, or a form to fill in. The answer is shown once it is in the log,
// so every tab shows the same.

import { toolContent } from "./content.js";
import { asText, byId, element, link, listOf, setChildren } from "./dom.js";
import { form } from "./forms.js";
import { markdown } from "./markdown.js";
import { ignoreDoubleClicks, watchSeen } from "./seen.js";

const ACTIONS = new Map([
  ["accept", "Answered"],
  ["decline", "Declined"],
]);

export function requestView({ id, method, params }, above, reply) {
  const controls = element("fieldset");
  async function answer(result) {
    if (!isSeen()) return;
    controls.disabled = true;
    controls.disabled = await reply(id, result);
  }
  let ask = unknown(method, params);
  if (method === "session/request_permission") ask = permission(params ?? {}, above, answer);
  if (method === "elicitation/create") ask = elicitation(params ?? {}, answer);
  controls.append(
    reply && ask.controls ? ask.controls : element("p.hint", {}, "Waiting for an answer from someone else."),
  );
  const isSeen = watchSeen(controls, byId("scroller"));
  ignoreDoubleClicks(controls);
  const outcome = element("span.outcome");
  const head = element(
    "header",
    {},
    element("span.name", {}, ask.name),
    element("span.title", {}, ask.title),
    outcome,
  );
  const node = element("section.request", { ariaLabel: ask.name });
  function update({ open, result }) {
    node.classList.toggle("open", open);
    const by = asText(result?._meta?.relay?.sub);
    outcome.textContent = open ? "" : (result ? ask.outcome(result) : "Not answered") + (by && ` · ${by}`);
    setChildren(node, open ? [head, ...ask.details, controls] : [head]);
  }
  return { node, update };
}

function permission({ toolCall, subject, title, description, options }, above, answer) {
  const tool = toolCall ?? subject?.toolCall ?? { rawInput: subject?.command };
  // The tool call just above shows its diffs already.
  const shown = above?.type === "tool" ? above.content.filter(({ type }) => type === "diff").map(asText) : [];
  const content = listOf(tool.content).filter((part) => !shown.includes(asText(part)));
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
    title: asText(title ?? tool.title ?? tool.toolCallId),
    details: [...(description ? [markdown(asText(description))] : []), ...toolContent({ ...tool, content })],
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
  return {
    name: "Question",
    title,
    details: [rest && markdown(rest), url && element("p", {}, link(url, asText(url)))].filter(Boolean),
    controls: form(requestedSchema, answer),
    outcome: ({ action }) => ACTIONS.get(action) ?? "Cancelled",
  };
}

function unknown(method, params) {
  return {
    name: "Request",
    title: method,
    details: [element("pre", {}, asText(params))],
    outcome: () => "Answered",
  };
}

import { Relay, RelayError, emptyConversation, reduce } from "acp-relay-client";

const $ = (selector) => document.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const report = (error) => ($("#status").textContent = error.message);
const openSession = () => decodeURIComponent(location.hash.slice(1));

const { url, agent } = await (await fetch("settings")).json();
const relay = new Relay(url, {
  async token() {
    const response = await fetch(`token${location.search}`, { method: "POST" });
    if (response.status === 401) throw new RelayError("unauthorized", "Add ?user=yourname to the address.");
    return (await response.json()).token;
  },
});

let following = new AbortController();
let asked = [];

async function open() {
  following.abort();
  const { signal } = (following = new AbortController());
  let conversation = emptyConversation;
  draw(conversation);
  const { sessions } = await relay.listSessions();
  const link = ({ sessionId }) =>
    make("a", { href: `#${sessionId}`, textContent: `${sessionId.slice(0, -26)} ` });
  $("#sessions").replaceChildren(...sessions.map(link));
  if (!openSession()) return;
  for await (const event of relay.follow(openSession(), { compact: true, signal })) {
    draw((conversation = reduce(conversation, event)));
  }
}

function draw({ items, pending, running }) {
  const said = items.filter((item) => item.type === "user" || item.type === "agent");
  $("#messages").replaceChildren(
    ...said.map(({ type, text }) => make("p", { className: type, textContent: text })),
  );
  if (pending !== asked) ask(pending);
  $("#status").textContent = running ? "The agent is working." : (items.at(-1)?.error?.message ?? "");
}

// New buttons wait half a second, or a click that was meant for the ones before would answer unseen.
function ask(pending) {
  const shown = (asked = pending).flatMap(buttons);
  $("#questions").replaceChildren(...shown);
  setTimeout(() => shown.forEach((button) => (button.disabled = document.hidden)), 500);
}

function buttons({ id, params }) {
  return (params.options ?? []).map(({ optionId, name }) =>
    make("button", {
      textContent: `${name}: ${params.toolCall?.title ?? params.title}`,
      disabled: true,
      onclick({ detail: clicks }) {
        if (clicks > 1) return;
        ask(asked); // so that a held key answers once
        relay.reply(openSession(), id, { outcome: { outcome: "selected", optionId } }).catch(report);
      },
    }),
  );
}

async function send(form) {
  if (!openSession()) location.hash = (await relay.createSession({ agent })).sessionId;
  await relay.prompt(openSession(), form.text.value);
  form.reset();
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  send(event.target).catch(report);
};
document.addEventListener("visibilitychange", () => ask(asked));
addEventListener("hashchange", () => open().catch(report));
open().catch(report);

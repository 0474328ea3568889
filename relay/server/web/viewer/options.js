// Draws the pickers for a pool's options, such as its model and its mode. They hold no state of their own.

import { asText, byId, element, listOf, setChildren, setText } from "./dom.js";

let shownOptions = null;
let pickers = [];
let onChoice;

/** `choose(id, value)` must change the `config` of the next call at once. */
export function showOptions(pool, config, choose, note = "") {
  const options = listOf(pool?.options);
  if (asText(options) !== shownOptions) {
    [shownOptions, pickers] = [asText(options), options.map(picker)];
    setChildren(byId("options"), pickers.map(({ node }) => node));
  }
  onChoice = choose;
  const gone = noLongerOffered(pool, config);
  for (const { set } of pickers) set(config, gone);
  setText(byId("options-note"), [...gone.map((id) => explanation(pool, id, config[id])), note].join(" ").trim());
}

/** The ids in `config` whose values the pool does not offer. Until a worker has spoken, nobody knows. */
export function noLongerOffered(pool, config) {
  const isOffered = (id) => config[id] === null || valuesOf(optionOf(pool, id)).includes(config[id]);
  return pool?.probed ? Object.keys(config).filter((id) => !isOffered(id)) : [];
}

const optionOf = (pool, id) => listOf(pool.options).find((option) => option.id === id);
const entriesOf = (option) => listOf(option.options).flatMap((entry) => entry.options ?? entry);

function valuesOf(option) {
  if (!option) return [];
  if (option.type !== "boolean") return entriesOf(option).map(({ value }) => value);
  return option._meta?.relay?.fixed ? [option.currentValue] : [false, true];
}

function explanation(pool, id, value) {
  const option = optionOf(pool, id);
  const lost = `The agent no longer offers "${value}" for ${asText(option?.name ?? id)}`;
  if (!option) return `${lost}, so your next message goes without that choice.`;
  const usual = entriesOf(option).find((entry) => entry.value === option.currentValue)?.name;
  return `${lost}, so your next message uses "${asText(usual ?? option.currentValue)}".`;
}

function picker(option) {
  const { id, name, type, currentValue, options } = option;
  const label = asText(name ?? id);
  const property = type === "boolean" ? "checked" : "value";
  const input =
    type === "boolean"
      ? element("input", { type: "checkbox" })
      : element("select", { ariaLabel: label, title: label }, listOf(options).map(choice));
  input.disabled = valuesOf(option).length < 2;
  input.onchange = () => onChoice(id, input[property]);
  function set(config, gone) {
    const value = (gone.includes(id) ? null : config[id]) ?? currentValue;
    if (input[property] !== value) input[property] = value;
  }
  return { set, node: type === "boolean" ? element("label", {}, input, label) : input };
}

function choice({ value, name, options }) {
  if (options) return element("optgroup", { label: asText(name) }, listOf(options).map(choice));
  return element("option", { value: asText(value) }, asText(name ?? value));
}

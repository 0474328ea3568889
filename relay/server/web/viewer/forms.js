// The form of an elicitation, whose schema is a flat object of strings, numbers, booleans and choices.

import { asText, element, listOf, pluralize } from "./dom.js";

const INPUT_TYPES = new Map([
  ["email", "email"],
  ["uri", "url"],
  ["date", "date"],
]);

/** Returns the form as `node`, and `entered()`, which gives its values once the user has changed any. */
export function form(schema, answer) {
  const required = listOf(schema?.required);
  const fields = Object.entries(schema?.properties ?? {}).map(([name, property]) => ({
    name,
    property: property ?? {},
    ...field(property ?? {}, required.includes(name)),
  }));
  function check() {
    for (const { input, property, read } of fields) input.setCustomValidity(validationMessage(read(), property));
  }
  let isChanged = false;
  const values = () =>
    Object.fromEntries(fields.map(({ name, read }) => [name, read()]).filter(([, value]) => value !== undefined));
  function oninput() {
    isChanged = true;
    check();
  }
  function onsubmit(event) {
    event.preventDefault();
    answer({ action: "accept", ...(schema && { content: values() }) });
  }
  const row = ({ name, property: { title, description }, input }) =>
    element(
      "label",
      {},
      asText(title ?? name),
      input,
      description && element("span.hint", {}, asText(description)),
    );
  const decline = element(
    "button",
    { type: "button", onclick: () => answer({ action: "decline" }) },
    "Decline",
  );
  const actions = element("div.actions", {}, element("button.primary", {}, "Answer"), decline);
  check();
  const node = element("form", { onsubmit, oninput }, fields.map(row), actions);
  return { node, entered: () => isChanged && values() };
}

/** Shows an answer, with the titles that the schema gives its fields and choices. */
export function filledIn(schema, content) {
  function pair([name, value]) {
    const property = schema?.properties?.[name] ?? {};
    const choices = choicesOf(property.items ?? property);
    const titleOf = (each) => asText(choices.find((choice) => choice.const === each)?.title ?? each);
    const shown = typeof value === "boolean" ? (value ? "Yes" : "No") : [value].flat().map(titleOf).join(", ");
    return [element("dt", {}, asText(property.title ?? name)), element("dd", {}, shown)];
  }
  return element("dl", {}, Object.entries(content).flatMap(pair));
}

/** Checks the limits for which HTML has no attribute, or has one that differs from JSON Schema's. */
function validationMessage(value, { minLength, maxLength, minItems, maxItems, pattern }) {
  if (typeof value !== "string" && !Array.isArray(value)) return "";
  const { length } = [...value];
  const [least, most, verb, noun] = Array.isArray(value)
    ? [minItems, maxItems, "Choose", "option"]
    : [minLength, maxLength, "Use", "character"];
  if (Number.isFinite(least) && length < least) return `${verb} at least ${pluralize(least, noun)}.`;
  if (Number.isFinite(most) && length > most) return `${verb} at most ${pluralize(most, noun)}.`;
  try {
    return typeof pattern !== "string" || new RegExp(pattern, "u").test(value) ? "" : `It must match ${pattern}`;
  } catch {
    return ""; // JavaScript cannot compile this pattern, so the agent has to check the value.
  }
}

/** An input, and a function that reads its value, or undefined if it is left empty. */
function field(property, required) {
  const { type, default: preset } = property;
  const multiple = type === "array";
  const choices = choicesOf(multiple ? (property.items ?? {}) : property);
  if (choices.length) {
    const isPreset = (choice) => [preset].flat().includes(choice.const);
    const options = choices.map((c) =>
      element("option", { selected: isPreset(c) }, asText(c.title ?? c.const)),
    );
    const input = element("select", { multiple, required }, !multiple && element("option"), options);
    const chosen = () => choices.filter((_, index) => options[index].selected).map((choice) => choice.const);
    return { input, read: () => (multiple && chosen().length ? chosen() : chosen()[0]) };
  }
  if (type === "boolean") {
    const input = element("input", { type: "checkbox", checked: preset === true });
    return { input, read: () => input.checked };
  }
  const input = element("input", { ...kindOf(property), required, value: asText(preset) });
  function read() {
    if (input.value === "") return undefined;
    if (input.type === "datetime-local") return new Date(input.value).toJSON() ?? undefined;
    return input.type === "number" ? input.valueAsNumber : input.value;
  }
  return { input, read };
}

function kindOf({ type, format, minimum, maximum }) {
  if (format === "date-time") return { type: "datetime-local", max: "9999-12-31T23:59" };
  if (type !== "number" && type !== "integer") return { type: INPUT_TYPES.get(format) ?? "text" };
  const whole = type === "integer";
  // HTML counts steps from the minimum.
  const min = whole && Number.isFinite(minimum) ? Math.ceil(minimum) : minimum;
  return { type: "number", step: whole ? "1" : "any", min: asText(min), max: asText(maximum) };
}

function choicesOf(property) {
  return [
    ...listOf(property.oneOf ?? property.anyOf),
    ...listOf(property.enum).map((value) => ({ const: value })),
  ];
}

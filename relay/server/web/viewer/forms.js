// The form of an elicitation, whose schema is a flat object of strings, numbers, booleans and choices.

import { asText, element, listOf } from "./dom.js";

export function form(schema, answer) {
  const required = listOf(schema?.required);
  const fields = Object.entries(schema?.properties ?? {}).map(([name, property]) => ({
    name,
    property: property ?? {},
    ...field(property ?? {}, required.includes(name)),
  }));
  function onsubmit(event) {
    event.preventDefault();
    const content = Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
    answer({ action: "accept", ...(schema && { content }) });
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
  return element("form", { onsubmit }, fields.map(row), actions);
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
    return { input, read: () => (multiple ? chosen() : chosen()[0]) };
  }
  if (type === "boolean") {
    const input = element("input", { type: "checkbox", checked: preset === true });
    return { input, read: () => input.checked };
  }
  const numeric = type === "number" || type === "integer";
  const kind = numeric && { type: "number", step: type === "integer" ? "1" : "any" };
  const input = element("input", { ...kind, required, value: asText(preset) });
  return {
    input,
    read: () => (input.value === "" ? undefined : numeric ? input.valueAsNumber : input.value),
  };
}

function choicesOf(property) {
  return [
    ...listOf(property.oneOf ?? property.anyOf),
    ...listOf(property.enum).map((value) => ({ const: value })),
  ];
}

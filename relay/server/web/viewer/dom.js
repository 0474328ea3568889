// Builds the page from nodes. No string is ever parsed as markup, so what an agent sends stays text.

export const byId = (id) => document.getElementById(id);

/** `tag` may carry classes, as in "p.hint". Children are nodes or strings; empty ones are left out. */
export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = Object.assign(document.createElement(name), properties);
  if (classes.length) node.classList.add(...classes);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/** Turns any value into text, since any field of a frame may hold any JSON. */
export function asText(value) {
  return typeof value === "string" ? value : value == null ? "" : JSON.stringify(value, null, 2);
}

export const listOf = (value) => (Array.isArray(value) ? value.filter((each) => each != null) : []);

/** Returns a link if the address is a web page or a mailbox, and plain text for any other scheme. */
export function link(address, ...children) {
  const href = asText(address);
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", { title: href }, ...children);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

/** Writing the same text again would make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `nodes` the children. Those that are already in place are not moved, so they keep focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

export const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");

export const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const asSentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;

export function formatBytes(bytes) {
  const [size, unit] = bytes >= 2 ** 20 ? [2 ** 20, "MiB"] : [2 ** 10, "KiB"];
  return bytes < size ? pluralize(bytes, "byte") : `${Number((bytes / size).toFixed(1))} ${unit}`;
}

/** Not crypto.randomUUID, which a page on plain HTTP lacks. */
export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");

/** Makes `button` copy the text of `field`. Where the browser refuses, the text is left selected. */
export function copyOnClick(button, field) {
  const label = button.textContent;
  button.onclick = async () => {
    field.select();
    // A page on plain HTTP has no `navigator.clipboard`.
    const written = navigator.clipboard?.writeText(field.value).then(() => true, () => false);
    if (!((await written) || document.execCommand("copy"))) return;
    setText(button, "Copied");
    setTimeout(setText, 2000, button, label);
  };
}

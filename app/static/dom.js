// Elements are built from nodes and text, never from HTML, so whatever a plug-in or a model says stays text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replaces the children. Lists are flattened, and false and null are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const h = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Text in which `this` is code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const joined = (items, separator) => items.map((item, index) => (index ? [separator, item] : item));

export const card = (title, ...children) =>
  h("section", { class: "card", "aria-label": title }, h("h2", {}, title), children);

export const problem = ({ message, loc }) =>
  h("p", { class: "problem", role: "alert" }, message, loc && [" At ", h("code", {}, loc.join(".")), "."]);

/** Radio buttons drawn as tabs. `options` maps each value to its label, or to nothing to leave it out. */
export function tabs(label, options, chosen, onchange) {
  const tab = ([value, text]) =>
    text &&
    h(
      "label",
      {},
      h("input", { type: "radio", name: label, value, checked: value === chosen, onchange: () => onchange(value) }),
      text,
    );
  return h("div", { class: "tabs", role: "radiogroup", "aria-label": label }, Object.entries(options).map(tab));
}

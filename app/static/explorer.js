// The list and its search, and the page that the address names: #ops/NAME or #models/NAME.

import { get, latest } from "./api.js";
import { fill, h, problem } from "./dom.js";
import { linkTo, modelView, opView } from "./views.js";

const FIRST_PAGE = "#ops/Elu";
const [main, list, search, gradientOps] = ["main", "#list", "#search", "#gradient-ops"].map((selector) =>
  document.querySelector(selector),
);
const links = () => [...list.querySelectorAll("a")];
const plain = (name) => name.toLowerCase().replace(/[\s_-]/g, "");
let currentPage;

function markCurrent() {
  const current = links().find((link) => link.hash === currentPage);
  for (const link of links()) {
    link.ariaCurrent = link === current ? "page" : null;
    // The list is one stop for Tab, and the arrow keys move within it.
    link.tabIndex = link === (current ?? list.querySelector("a")) ? 0 : -1;
  }
  return current;
}

function group(title, kind, items, withSummaries) {
  const link = ({ name, summary }) =>
    h("a", { href: linkTo(kind, name), title: summary }, name, withSummaries && h("small", {}, summary));
  return items.length > 0 && [h("h2", {}, title, h("span", {}, items.length)), items.map(link)];
}

const showList = latest(
  async (signal) => {
    const query = search.value.trim();
    const [{ ops }, { models }] = await Promise.all([
      get(`v1/ops?${new URLSearchParams({ q: query })}`, signal),
      get("v1/models", signal),
    ]);
    const named = models.filter(({ name }) => plain(name).includes(plain(query)));
    if (query) {
      const none = !ops.length && !named.length && h("p", { role: "status" }, "Nothing matches.");
      fill(list, group("matches", "ops", ops, true), group("loaded models", "models", named), none);
      list.scrollTop = 0;
      markCurrent();
      return;
    }
    const families = Map.groupBy(
      ops.filter((op) => gradientOps.checked || !op.is_gradient),
      (op) => op.family,
    );
    search.placeholder = `Search ${ops.length} ops`;
    fill(
      list,
      group("loaded models", "models", models),
      [...families.keys()].sort().map((family) => group(family, "ops", families.get(family))),
      !models.length && [
        h("h2", {}, "loaded models"),
        h("p", {}, "None. ", h("code", {}, "--models DIR"), " loads them."),
      ],
    );
    markCurrent()?.scrollIntoView({ block: "nearest" });
  },
  (error) => fill(list, problem(error)),
);

const showPage = latest(
  async (signal) => {
    const [, kind, name] = location.hash.match(/^#(ops|models)\/(.+)/) ?? FIRST_PAGE.match(/^#(ops)\/(.+)/);
    const target = await get(`v1/${kind}/${encodeURIComponent(decodeURIComponent(name))}`, signal);
    const hadFocus = main.contains(document.activeElement);
    fill(main, (kind === "ops" ? opView : modelView)(target));
    main.scrollTop = 0;
    if (hadFocus) main.focus();
    document.title = `${target.name} · opserve`;
    currentPage = linkTo(kind, target.name);
    markCurrent()?.scrollIntoView({ block: "nearest" });
  },
  (error) => {
    fill(main, problem(error));
    [document.title, currentPage] = ["opserve", null];
    markCurrent();
  },
);

let searching = showList();
for (const control of [search, gradientOps]) control.addEventListener("input", () => (searching = showList()));

document.querySelector("nav").addEventListener("keydown", async (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) event.preventDefault();
  else if (event.key !== "Enter" || event.target !== search) return;
  await searching;
  const stops = [search, ...links()];
  if (step) stops[stops.indexOf(document.activeElement) + step]?.focus();
  else stops[1]?.click();
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("textarea, input:not([type=radio], [type=checkbox], [type=range])"))
    return;
  event.preventDefault();
  search.select();
  search.focus();
});

addEventListener("hashchange", () => showPage());
showPage();

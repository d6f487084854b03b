// Swagger UI resolves the whole of its document for each operation that is opened, which takes seconds with every
// op in it. So it gets one section at a time: the general routes, or those of one op.

import { ROOT, apiKey, get } from "./api.js";
import { fill, h, problem } from "./dom.js";

const HINT = "Each op also has routes and schemas of its own. Choose one at the top of the page.";

const opOf = (path) => path.match(/^\/v1\/ops\/(\w+)/)?.[1] ?? "";
const addressOf = (op) => location.pathname + (op && `?op=${op}`);

/** Swagger UI cannot write msgpack, and where there is no example it makes one up that the service would refuse. */
function prefillOnlyWhatRuns({ requestBody }) {
  const json = requestBody?.content["application/json"];
  if (json) requestBody.content = { "application/json": { example: "", ...json } };
}

function sectionOf(whole, op) {
  const paths = Object.entries(whole.paths).filter(([path]) => opOf(path) === op);
  const tags = paths.flatMap(([, item]) => Object.values(item).flatMap((operation) => operation.tags));
  const components = { ...whole.components, schemas: {}, responses: {} };
  const include = (value) => {
    for (const [, kind, name] of JSON.stringify(value).matchAll(/"\$ref":"#\/components\/(\w+)\/(\w+)"/g)) {
      if (!components[kind][name]) include((components[kind][name] = whole.components[kind][name]));
    }
  };
  include(paths);
  return {
    ...whole,
    info: { ...whole.info, description: `${whole.info.description}\n${HINT}` },
    servers: whole.servers.map(({ url }) => ({ url: new URL(url, ROOT).href })),
    tags: whole.tags.filter(({ name }) => tags.includes(name)),
    paths: Object.fromEntries(paths),
    components,
  };
}

function show(whole, op) {
  const domNode = h("div");
  fill(document.querySelector("main"), domNode);
  const ui = SwaggerUIBundle({
    domNode,
    spec: sectionOf(whole, op),
    deepLinking: true,
    tryItOutEnabled: true,
    defaultModelsExpandDepth: -1,
    validatorUrl: null,
    onComplete: () => whole.security && ui.preauthorizeApiKey("key", apiKey()),
  });
}

const dark = matchMedia("(prefers-color-scheme: dark)");
const followScheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followScheme);
followScheme();

try {
  const whole = await get("openapi.json");
  Object.values(whole.paths).flatMap(Object.values).forEach(prefillOnlyWhatRuns);
  const select = document.querySelector("#section");
  const runs = Object.entries(whole.paths).filter(([path]) => path === `/v1/ops/${opOf(path)}`);
  const families = Map.groupBy(runs, ([, { post }]) => post.tags[0]);
  const option = ([path]) => h("option", {}, opOf(path));
  const byPath = ([one], [other]) => one.localeCompare(other);
  select.append(
    ...[...families.keys()]
      .sort()
      .map((label) => h("optgroup", { label }, families.get(label).sort(byPath).map(option))),
  );
  let shown = null;
  const followAddress = () => {
    // Swagger UI owns the fragment, #/TAG/OPERATION, and clears it when an operation is closed.
    const linked = Object.keys(whole.paths).find((path) =>
      Object.values(whole.paths[path]).some(({ operationId }) => operationId === location.hash.split("/")[2]),
    );
    const named = linked ? opOf(linked) : new URLSearchParams(location.search).get("op");
    select.value = `/v1/ops/${named}` in whole.paths ? named : "";
    history.replaceState(null, "", addressOf(select.value) + location.hash);
    if (select.value !== shown) show(whole, (shown = select.value));
  };
  select.addEventListener("change", () => {
    history.pushState(null, "", addressOf(select.value));
    followAddress();
  });
  addEventListener("popstate", followAddress);
  followAddress();
} catch (error) {
  fill(document.querySelector("main"), problem(error));
}

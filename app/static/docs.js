// Swagger UI resolves the whole of its document for each operation that is opened, which takes seconds with every
// op in it. So it gets one section at a time: the general routes, or the ops of one family.

import { ROOT, apiKey, get } from "./api.js";
import { fill, h, problem } from "./dom.js";

const HINT = "Each op also has routes and schemas of its own. Choose its family at the top of the page.";

const isFamily = (tag) => tag.endsWith(" ops");

function sectionOf(whole, family) {
  const shown = (tag) => (family ? tag === family : !isFamily(tag));
  const paths = Object.entries(whole.paths).filter(([, item]) =>
    Object.values(item).some(({ tags }) => shown(tags[0])),
  );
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
    tags: whole.tags.filter(({ name }) => shown(name)),
    paths: Object.fromEntries(paths),
    components,
  };
}

function show(whole, family) {
  const domNode = h("div");
  fill(document.querySelector("main"), domNode);
  const ui = SwaggerUIBundle({
    domNode,
    spec: sectionOf(whole, family),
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
  const select = document.querySelector("#section");
  const families = whole.tags.map(({ name }) => name).filter(isFamily);
  select.append(...families.map((name) => h("option", { value: name }, name)));
  // Swagger UI's links are #/TAG/OPERATION.
  select.value = families.find((name) => encodeURIComponent(name) === location.hash.split("/")[1]) ?? "";
  select.addEventListener("change", () => {
    history.replaceState(null, "", `#/${encodeURIComponent(select.value)}`);
    show(whole, select.value);
  });
  show(whole, select.value);
} catch (error) {
  fill(document.querySelector("main"), problem(error));
}

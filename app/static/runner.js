// A request to edit and send, its reply, and the same call as code.

import { call, latest } from "./api.js";
import { card, fill, h, problem, prose, tabs } from "./dom.js";
import { recall, remember } from "./drafts.js";
import { imageInput, imageTensor } from "./image.js";
import { format, isRecord, parse } from "./json.js";
import { replyView } from "./reply.js";
import { GRADIENT_FIELDS, curl, python } from "./snippets.js";

const LANGUAGES = { curl, Python: python };
const NOTES = {
  summed: "This is the gradient of the sum of the outputs. Add `output_grads` to weight their elements.",
  weighted: "`output_grads` weights the outputs' elements. Without it, this is the gradient of their sum.",
  large: "The inputs are too large to write out, and a plan needs only their shapes. Give them `data` to run them.",
  unknown: "No inputs were found that this model accepts. Give each one its sizes, and `data` to run it.",
};

/** The buttons that ask for a whole matrix: the field that each sets, its value, and the fields that it displaces. */
const MATRICES = {
  Jacobian: ["jacobian", true, ["output_grads", "tangents", "stacked"]],
  Hessian: ["hessian", "full", []],
};

const toolbar = (...children) => h("div", { class: "toolbar" }, children);

/** The text that each verb opens with. A model without examples gets an outline to complete. */
function examplesOf({ inputs, example, gradient_example, plan_example }) {
  const outline = { inputs: Object.fromEntries(inputs.map(({ name, dtype, shape }) => [name, { dtype, shape }])) };
  const usual = format(example ?? plan_example ?? outline);
  const mayDifferentiate = example ? gradient_example : inputs.some((input) => input.differentiable);
  return {
    ...(mayDifferentiate && { gradient: gradient_example ? format(gradient_example) : usual }),
    run: usual,
    plan: usual,
  };
}

function codeCard() {
  let [language, shown] = [recall("language") ?? "curl", null];
  const snippet = h("pre", { class: "snippet", tabindex: 0 });
  const copy = () => {
    // The clipboard API is missing on plain HTTP, except on loopback, and this works everywhere.
    getSelection().selectAllChildren(snippet);
    if (document.execCommand("copy")) fill(button, "Copied");
    getSelection().empty();
  };
  const button = h("button", { onclick: copy });
  const show = (request) => {
    fill(snippet, LANGUAGES[language]((shown = request)));
    fill(button, "Copy");
  };
  const choose = (chosen) => {
    remember("language", (language = chosen));
    show(shown);
  };
  const chooser = tabs("Language", { curl: "curl", Python: "Python" }, language, choose);
  return { element: card("As code", toolbar(chooser, button), snippet), show };
}

/**
 * `kind` is "op" or "model". `follower.follow(request)` hears of each request that the user writes, and
 * `follower.reset()` of Reset. Gives the cards, and `amend(change)`, which lets a function change the request.
 */
export function runner(kind, target, follower) {
  const examples = examplesOf(target);
  const labels = { gradient: examples.gradient && "Gradient", run: "Value", plan: "Plan" };
  const page = `${kind} ${target.name}`;
  const draft = recall(page);
  let verb = draft?.verb in examples ? draft.verb : target.example ? Object.keys(examples)[0] : "plan";
  let setAside = draft?.setAside ?? "{}";
  let [sent, running, displaced] = [null, false, {}];

  const editor = h("textarea", { "aria-label": "Request", spellcheck: "false" }, draft?.text ?? examples[verb]);
  const reply = h("div", { class: "reply", role: "status", "aria-label": "Reply" });
  const [route, note, progress] = [h("code", { class: "route" }), h("p", { class: "note" }), h("span")];
  const code = codeCard();
  const path = () => `v1/${kind}s/${encodeURIComponent(target.name)}${verb === "run" ? "" : `/${verb}`}`;
  const isUntouched = () => editor.value === examples[verb];
  const isIncomplete = () => isUntouched() && !target.example && !(verb === "plan" && target.plan_example);

  const showProgress = () => {
    const outdated = sent !== null && sent !== path() + editor.value;
    reply.classList.toggle("stale", running || outdated);
    reply.ariaBusy = running;
    progress.className = `note ${outdated ? "outdated" : ""}`;
    const shortcut = [h("kbd", {}, "Ctrl"), " ", h("kbd", {}, "Enter"), " runs it"];
    fill(progress, outdated ? "Changed since the last run" : running ? "Running…" : shortcut);
  };
  const noteText = () => {
    if (!target.example && isUntouched()) return target.plan_example ? NOTES.large : NOTES.unknown;
    const request = parse(editor.value);
    if (verb !== "gradient" || request?.jacobian) return "";
    const text = request?.output_grads ? NOTES.weighted : NOTES.summed;
    return request?.hessian ? `${text} The Hessian is of the same sum.` : text;
  };
  const refresh = () => {
    editor.rows = Math.min(20, editor.value.split("\n").length);
    runButton.disabled = isIncomplete();
    const request = parse(editor.value);
    for (const { field, button } of matrixButtons) {
      button.hidden = verb !== "gradient";
      button.disabled = isIncomplete() || !isRecord(request);
      button.ariaPressed = Boolean(request?.[field]);
    }
    fill(route, `POST /${path()}`);
    fill(note, prose(noteText()));
    code.show({ kind, target, verb, path: path(), body: editor.value });
    remember(page, { verb, setAside, text: isUntouched() ? null : editor.value });
    showProgress();
  };
  const showReply = (view) => {
    running = false;
    fill(reply, view);
    showProgress();
  };
  const send = latest(
    async (signal) => {
      [sent, running] = [path() + editor.value, true];
      showProgress();
      const body = editor.value;
      showReply(isIncomplete() ? null : replyView(Object(parse(body)), await call(path(), body, signal)));
    },
    (error) => showReply(problem(error)),
  );
  const runButton = h("button", { class: "primary", onclick: () => send() }, "Run");

  const update = () => {
    refresh();
    send();
  };
  const tellFollower = () => follower?.follow(parse(editor.value));
  const reset = () => {
    [editor.value, setAside, displaced] = [examples[verb], "{}", {}];
    follower?.reset();
    tellFollower();
    update();
  };
  const rewrite = (change) => {
    const request = parse(editor.value);
    if (!isRecord(request)) return;
    const before = format(request);
    change(request);
    if (format(request) !== before) editor.value = format(request);
  };
  const amend = (change) => {
    rewrite(change);
    update();
  };
  const toggle = (field, value, others) => (request) => {
    const wasOn = request[field];
    for (const name of ["jacobian", "hessian"]) delete request[name];
    Object.assign(request, { ...displaced, ...request });
    displaced = {};
    if (wasOn) return delete request.per_sample;
    for (const name of others.filter((name) => name in request)) {
      displaced[name] = request[name];
      delete request[name];
    }
    request[field] = value;
  };
  const matrixButtons = Object.entries(MATRICES).map(([label, [field, ...rest]]) => ({
    field,
    button: h("button", { onclick: () => amend(toggle(field, ...rest)) }, label),
  }));
  const imagePort = kind === "model" && imageInput(target);
  const takeImage = latest(
    async (signal, file) => {
      const tensor = await imageTensor(file, imagePort);
      signal.throwIfAborted();
      amend((request) => {
        request.inputs = { ...(isRecord(request.inputs) && request.inputs), [imagePort.name]: tensor };
        request.encoding = "list";
      });
    },
    (error) => showReply(problem(error)),
  );
  const onchange = ({ target }) => takeImage(target.files[0]).then(() => (target.value = ""));
  const picker = h("input", { type: "file", accept: "image/*", hidden: true, onchange });
  const imageButton = imagePort && [picker, h("button", { onclick: () => picker.click() }, "Picture…")];
  // Value refuses the fields of a gradient, so they wait until another verb is chosen.
  const moveGradientFields = (request) => {
    if (verb === "run") {
      const fields = Object.entries(request).filter(([field]) => field in GRADIENT_FIELDS);
      for (const [field] of fields) delete request[field];
      setAside = format(Object.fromEntries(fields));
    } else {
      Object.assign(request, { ...parse(setAside), ...request });
      setAside = "{}";
    }
  };
  const chooseVerb = (chosen) => {
    const untouched = isUntouched() && setAside === "{}";
    verb = chosen;
    if (untouched) editor.value = examples[verb];
    else rewrite(moveGradientFields);
    update();
  };
  editor.addEventListener("input", () => {
    refresh();
    tellFollower();
  });
  editor.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && send());
  tellFollower();
  update();

  const request = card(
    "Try it",
    toolbar(tabs("Verb", labels, verb, chooseVerb), route),
    editor,
    toolbar(
      runButton,
      h("button", { onclick: reset }, "Reset"),
      matrixButtons.map(({ button }) => button),
      imageButton,
      progress,
    ),
    reply,
    note,
  );
  return { cards: [request, code.element], amend };
}

"""The explorer and /docs in Chromium. The guarded service has a key, a plug-in, models and a path prefix."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import onnx
import orjson
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from app.envelope import SUFFIXES
from ops.core.registry import all_ops
from opserve import OpserveError
from tests.serving import ROOT, serving

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None and "CI" not in os.environ, reason="Chromium is not on PATH")

KEY = "open-sesame"
PREFIX = "/team/opserve"
MARKUP = "<b id=injected>bold</b> <img src=x> [link](//nowhere.invalid) &amp;"
PLUGIN = f'''
from ops import GO, Node, pointwise

@pointwise("Marked(X) -> Y", gradient=Node("Marked", GO(0)), example=[1.0])
def marked(x, *, out, label: str = "{MARKUP}"):
    """Summary {MARKUP}

    X: Input {MARKUP}
    label: Attribute {MARKUP}
    """
    out[...] = 2 * x
'''
WIDE_MODEL = '<ir_version: 8, opset_import: ["": 17]> wide (float[n, 3, 224, 224] x) => (float[] y) {y = Relu(x)}'
# Each is spelt in a way that Python, NumPy, the client or the shell would read differently from the service.
ODD_CALLS = [
    ("ops/Relu", '{"inputs":[{"data":[1,-2]}]}'),
    ("ops/Sum/gradient", '{"inputs": [{"shape": [2, 1], "data": [1, -2]}]}'),
    ("ops/Neg", '{"inputs": [[Infinity, -Infinity, NaN, "NaN", -0, 1E2, 100000000000000000000]]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "float16", "data": [-0, Infinity]}], "encoding": "list"}'),
    ("ops/Neg", '{"inputs": [{"dtype": "FP32", "shape": [1], "data": "AACAPw=="}], "encoding": "list"}'),
    ("ops/Neg", '{"inputs": [{"dtype": "bfloat16", "data": [1.00390626]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "int64", "data": ["9007199254740993", 1e18]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "int32", "data": [1.5]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "int8", "data": [300]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "float32", "data": [1e39]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "float32", "data": [[1], [2, 3]]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "float32", "shape": [4], "data": [[1, 2], [3, 4]]}]}'),
    ("ops/Neg", '{"inputs": [{"dtype": "float32", "shape": [2, 0], "data": []}]}'),
    ("ops/Neg", '{"inputs": {"dtype": "float32", "data": [1]}}'),
    ("ops/Neg", '{"inputs": [1], "wrt": [0]}'),
    ("ops/Elu", '{"inputs": [-1], "alpha": 2}'),
    ("ops/Elu", '{"inputs": [-1], "attrs": {"lambda": 2, "it\'s $(x)": 1, "constructor": 1}}'),
    ("ops/Elu/gradient", '{"inputs": [-1], "attrs": {"jacobian": true}}'),
    ("ops/Elu/gradient", '{"inputs": {"X": [-1]}, "attrs": {"alpha": Infinity}, "output_grads": [{"data": [3]}]}'),
    ("ops/Mul", '{"inputs": [[1, 2], 3], "tangents": {"B": [1, 2]}, "stacked": true}'),
    ("ops/Mul", '{"inputs": [[1, 2], 3], "tangents": []}'),
    ("ops/Mul/gradient", '{"inputs": [[1, 2], [3, 4]], "tangents": [[1, 0]], "hessian": "full", "per_sample": true}'),
    ("models/dense/gradient", '{"inputs": [[[1, 2, 3]]], "stop_gradients": ["y"]}'),
    ("ops/Relu/plan", '{"inputs": [{"dtype": "float32", "shape": [4, 4]}]}'),
    ("models/dense", '{"inputs": [{"data": [[1, 2, 3]]}], "outputs": ["y"]}'),
    ("models/dense/gradient", '{"inputs": {"x": [[1, 2, 3]]}, "jacobian": true, "wrt": null}'),
]
SNIPPETS = """async (calls) => {
  const { curl, python } = await import("./static/snippets.js");
  const { format } = await import("./static/json.js");
  return Promise.all(calls.map(async ([route, written]) => {
    const [kinds, name, verb = "run"] = route.split("/");
    const target = await (await fetch(`v1/${kinds}/${name}`)).json();
    const body = written ?? format(verb === "run" ? target.example : target.gradient_example);
    const call = { kind: kinds.slice(0, -1), target, verb, path: `v1/${route}`, body };
    return [body, curl(call), python(call)];
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab that must end with no script error, no breach of its policy and no request beyond loopback."""
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The URL of the service as a proxy shows it, which answers nothing outside the prefix."""
    plugin = tmp_path_factory.mktemp("plugin") / "marked.py"
    plugin.write_text(PLUGIN)
    models = tmp_path_factory.mktemp("models")
    output_of(sys.executable, "examples/make_models.py", models)
    for name in ("arm", "decay", "dense", "heat"):
        (models / f"{name}.onnx").unlink()
    onnx.save(onnx.parser.parse_model(WIDE_MODEL), models / "wide.onnx")

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = upstream.request(
                self.command, self.path.removeprefix(PREFIX), content=body, headers=self.headers.items()
            )
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    with (
        serving("--plugin", plugin, models=models, api_key=KEY) as server,
        httpx.Client(base_url=server.url, timeout=60) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.shutdown()


def enter_key(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def reply_of(page):
    return page.get_by_role("status", name="Reply")


def send(page, request):
    page.get_by_label("Request").fill(request)
    page.keyboard.press("Control+Enter")


def copied(page, language):
    page.get_by_role("radio", name=language).check()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def signed_opacity(heat_map):
    """Of each pixel: positive where it is orange, and negative where it is blue."""
    read = "(c) => [c.width, Array.from(c.getContext('2d').getImageData(0, 0, c.width, c.height).data)]"
    width, data = heat_map.evaluate(read)
    red, _, blue, opacity = np.reshape(data, (-1, width, 4)).transpose(2, 0, 1)
    return np.sign(red - blue) * opacity


def output_of(*command):
    environment = os.environ | {"OPSERVE_API_KEY": KEY}
    return subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True, text=True).stdout


def outcome_of_program(program):
    """The error's code, or each tensor as its dtype, its shape and the text of its elements."""
    try:
        exec(program, scope := {})
    except OpserveError as error:
        return error.code
    result = scope["result"]
    if hasattr(result, "cost"):
        return [(np.dtype(dtype).name, list(shape), "None") for dtype, shape in result.outputs.values()]
    if hasattr(result, "gradients"):
        result = tuple(x for arrays in result.fields().values() for x in arrays.values())
    arrays = result if isinstance(result, tuple) else [result]
    return [(x.dtype.name, list(x.shape), elements_text(x.tolist(), x.dtype.name)) for x in arrays]


def elements_text(data, dtype):
    return repr(data if data is None else np.array(data, float if "float" in dtype else dtype).ravel().tolist())


def outcome_of_reply(answer):
    tensors = [x for field in SUFFIXES for x in answer.get(field, [])]
    return answer.get("code") or [(x["dtype"], x["shape"], elements_text(x.get("data"), x["dtype"])) for x in tensors]


def test_only_the_pages_are_public(guarded):
    for path in ("/", "/docs", "/static/explorer.js", "/static/swagger-ui-bundle.js"):
        reply = httpx.get(guarded + path).raise_for_status()
        assert reply.headers["content-security-policy"].startswith("default-src 'self';")
    for path in ("/openapi.json", "/v1/ops", "/v1/models"):
        assert httpx.get(guarded + path).status_code == 401


@pytest.mark.parametrize("name", ["missing.js", "%2e%2e", "..%2fmain.py", "a%00b", "x" * 300])
def test_a_file_that_is_not_there_is_a_404(http, name):
    assert http.get(f"/static/{name}").json()["status"] == 404


@needs_chromium
class TestExplorer:
    def test_the_plot_follows_the_attributes(self, page, server):
        page.goto(f"{server.url}/#ops/Elu")
        page.get_by_label("From", exact=True).fill("-6")
        page.get_by_label("To", exact=True).fill("2")
        page.get_by_label("alpha value").fill("0.5")
        expect(page.locator("figcaption")).to_have_text(
            f"X = -1Y = {0.5 * math.expm1(-1):.5g}∂Y/∂X = {0.5 * math.exp(-1):.5g}∂²Y/∂X² = {0.5 * math.exp(-1):.5g}"
        )
        expect(reply_of(page)).to_contain_text("[-0.316060")
        assert orjson.loads(page.get_by_label("Request").input_value())["attrs"] == {"alpha": 0.5}

    def test_the_plot_follows_the_request_and_back_keeps_both(self, page, server):
        page.goto(f"{server.url}/#ops/Elu")
        caption, editor = page.locator("figcaption"), page.get_by_label("Request")
        page.get_by_label("From", exact=True).fill("-6")
        page.get_by_label("To", exact=True).fill("2")
        editor.fill(edited := '{"inputs": [-1], "attrs": {"alpha": 3}}')
        expect(caption).to_contain_text(f"Y = {3 * math.expm1(-1):.5g}")
        page.get_by_role("link", name="Clip", exact=True).click()
        expect(page.locator("h1")).to_have_text("Clip")
        editor.fill('{"inputs": {"input": [1], "max": -2}}')
        expect(caption).to_contain_text("output = -2")
        page.get_by_label("max value").fill("-3")
        expect(reply_of(page).locator(".tensor").first).to_contain_text("[-3]")
        page.go_back()
        expect(editor).to_have_value(edited)
        expect(caption).to_contain_text(f"Y = {3 * math.expm1(-1):.5g}")
        page.get_by_role("button", name="Reset").click()
        expect(page.get_by_label("alpha value")).to_have_value("1")
        expect(caption).to_contain_text("X = 1Y = 1")

    def test_the_plot_is_true_and_legible_on_a_phone(self, page, server):
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(f"{server.url}/#ops/Log")
        expect(page.locator("figcaption")).to_have_text("input = 1output = 0∂output/∂input = 1∂²output/∂input² = -1")
        assert len({path.get_attribute("d").split()[0] for path in page.locator("figure path").all()}) == 1
        page.get_by_label("To", exact=True).fill("1000000.001")
        page.get_by_label("From", exact=True).fill("1000000")
        expect(page.locator("figure text").first).to_have_text("1e+6")
        frame = page.get_by_role("img", name="against").bounding_box()
        labels = page.locator("figure text")
        assert len(set(labels.all_text_contents())) == labels.count()
        for box in (label.bounding_box() for label in labels.all()):
            assert frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"]
            assert box["height"] >= 12
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    def test_an_old_reply_does_not_look_current(self, page, server):
        page.goto(f"{server.url}/#ops/MatMul")
        expect(reply_of(page).locator(".tensor").first).to_be_visible()
        page.get_by_label("Request").fill('{"inputs": [[2], [21]]}')
        expect(page.get_by_text("Changed since the last run")).to_be_visible()
        expect(reply_of(page)).to_have_css("opacity", "0.3")
        held = []
        page.route("**/gradient", lambda route: held.append(route))
        with page.expect_request("**/gradient"):
            page.get_by_role("button", name="Run").click()
        expect(page.get_by_text("Running…")).to_be_visible()
        expect(reply_of(page)).to_have_css("opacity", "0.3")
        held[0].continue_()
        expect(reply_of(page)).to_contain_text("42")
        expect(reply_of(page)).to_have_css("opacity", "1")

    def test_softmax_opens_with_output_grads_which_value_sets_aside(self, page, server):
        page.goto(f"{server.url}/#ops/Softmax")
        editor = page.get_by_label("Request")
        expect(editor).to_have_value(re.compile("output_grads"))
        expect(page.get_by_role("region", name="Try it")).to_contain_text("output_grads weights the outputs")
        editor.fill('{"inputs": [[0, 0]], "output_grads": [[4, 0]]}')
        page.get_by_role("radio", name="Value").check()
        expect(reply_of(page).locator(".tensor pre")).to_have_text(["[0.5, 0.5]"])
        page.get_by_role("radio", name="Gradient").check()
        expect(reply_of(page).locator(".tensor pre")).to_have_text(["[0.5, 0.5]", "[1, -1]"])

    def test_a_jacobian_and_a_hessian_are_heat_maps(self, page, server):
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(f"{server.url}/#ops/Mul")
        page.get_by_label("Request").fill('{"inputs": [[2, -4, 0], [1]], "output_grads": [[1, 5, -10]]}')
        page.get_by_role("button", name="Jacobian").click()
        by_b = page.get_by_role("img", name="Heat map of ∂B, 3 by 1")
        assert signed_opacity(by_b).tolist() == [[128], [-255], [0]]
        by_b.press("ArrowDown")
        expect(page.locator(".readout").last).to_have_text("[1, 0] = -4")
        page.get_by_role("button", name="Hessian").click()
        expect(page.get_by_role("button", pressed=True)).to_have_text("Hessian")
        block = page.get_by_role("img", name="Heat map of ∂²B,A, 1 by 3")
        assert signed_opacity(block).tolist() == [[26, 128, -255]]
        block.hover()
        expect(page.locator(".readout").last).to_have_text("[0, 1] = 5")
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    def test_a_pictures_gradient_is_a_heat_map(self, page, guarded, tmp_path):
        picture = np.zeros((20, 30), np.uint8)
        picture[5, 22] = 255
        Image.fromarray(picture).save(tmp_path / "dot.png")
        (tmp_path / "text.png").write_text("no picture")
        page.goto(f"{guarded}/#models/stripes")
        enter_key(page)
        expect(reply_of(page)).to_contain_text("∂image")
        for file in ("text.png", "dot.png"):
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Picture").click()
            chooser.value.set_files(tmp_path / file)
            expect(reply_of(page)).to_contain_text("text.png is not a picture" if file == "text.png" else "20, 30]")
        heat = signed_opacity(page.get_by_role("img", name="Heat map of ∂image, 20 by 30"))
        assert heat[5, 22] == 255
        assert np.abs(heat).sum() == np.abs(heat[3:8, 20:25]).sum()

    def test_a_model_opens_on_a_request_that_runs(self, page, guarded):
        page.goto(f"{guarded}/#models/stripes")
        enter_key(page)
        expect(reply_of(page)).to_contain_text("∂imagefloat32[1, 1, 3, 3]")
        page.get_by_role("link", name="wide", exact=True).click()
        expect(reply_of(page)).to_contain_text("float32[1, 3, 224, 224]")
        page.get_by_role("radio", name="Value").check()
        expect(page.get_by_role("region", name="Try it")).to_contain_text("too large to write out")
        expect(page.get_by_role("button", name="Run")).to_be_disabled()

    def test_the_code_is_the_call_that_ran(self, page, server, http):
        page.goto(server.url)
        prefilled = [
            (f"ops/{op.name}" + "/gradient" * any(map(op.differentiable, op.inputs)), None) for op in all_ops()
        ]
        calls = ODD_CALLS + prefilled
        for (route, written), (body, command, program) in zip(calls, page.evaluate(SNIPPETS, calls), strict=True):
            reply = http.post(f"/v1/{route}", content=body)
            assert outcome_of_program(program) == outcome_of_reply(reply.json()), program
            if written:
                assert json.loads(output_of("sh", "-c", command)) == reply.json(), command
            else:
                assert reply.status_code == 200, reply.text

    def test_shows_the_schema_and_the_wiring(self, page, server):
        page.goto(f"{server.url}/#ops/Conv")
        expect(page.get_by_role("region", name="Schema")).to_contain_text('"VALID", default "NOTSET"')
        wiring = page.get_by_role("region", name="Gradient")
        expect(wiring).to_contain_text("GI(2)∂B = ConvBiasGradient(GO(0)∂Y)")
        wiring.get_by_role("link", name="ConvBiasGradient").click()
        expect(page.locator("h1")).to_have_text("ConvBiasGradient")
        page.go_back()
        expect(page.locator("h1")).to_have_text("Conv")

    def test_each_kind_of_op_runs_and_is_plotted_if_it_can_be(self, page, server):
        curves = {
            "Log": 3,
            "Sum": 3,
            "Where": 3,
            "Gelu": 3,
            "Less": 1,
            "tanh_bp": 3,
            "And": 0,
            "Split": 0,
            "Constant": 0,
        }
        for name, count in curves.items():
            page.goto(f"{server.url}/#ops/{name}")
            expect(page.locator("h1")).to_have_text(name)
            expect(reply_of(page).locator(".tensor").first).to_be_visible()
            expect(page.locator("figure path")).to_have_count(count)
            expect(page.get_by_role("alert")).to_have_count(0)

    def test_runs_an_edited_request_and_shows_its_errors(self, page, server):
        page.goto(f"{server.url}/#ops/Add")
        page.get_by_role("radio", name="Value").check()
        send(page, '{"inputs": [{"dtype": "int64", "data": [9007199254740992]}, 1]}')
        expect(reply_of(page).locator(".tensor")).to_have_text(["Cint64[1][9007199254740993]"])
        send(page, '{"inputs": [[1, 2], [1, 2, 3]]}')
        expect(reply_of(page)).to_contain_text("cannot broadcast")
        send(page, '{"inputs": ')
        expect(reply_of(page)).to_contain_text("not valid JSON")
        page.get_by_role("button", name="Reset").click()
        page.get_by_role("radio", name="Plan").check()
        expect(reply_of(page)).to_contain_text("bytes written")

    def test_shows_and_runs_a_model(self, page, server):
        page.goto(server.url)
        page.get_by_role("link", name="dense").click()
        expect(page.get_by_role("region", name="Schema")).to_contain_text("float32[batch, 3]")
        expect(reply_of(page)).to_contain_text(str(math.tanh(0.375))[:7])

    def test_an_unknown_op_gets_suggestions(self, page, server):
        page.goto(f"{server.url}/#ops/Sinhh")
        expect(page.get_by_role("alert")).to_contain_text("Did you mean 'Sinh'")

    def test_works_by_keyboard(self, page, server):
        page.goto(server.url)
        page.keyboard.type("/softplus\n")
        expect(page.locator("h1")).to_have_text("Softplus")
        page.keyboard.press("Control+a")
        page.keyboard.type("cos")
        page.keyboard.press("ArrowDown")
        expect(page.locator("#list a").first).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("figcaption")).to_contain_text(f"= {math.cos(1):.5g}")
        for key in ("Tab", "Tab", "ArrowLeft"):
            page.keyboard.press(key)
        expect(page.locator("figcaption")).to_contain_text(f"= {math.cos(0.9):.5g}")
        for key in ("Tab", "Tab", "Tab", "Tab", "ArrowRight", "Tab", "Control+a"):
            page.keyboard.press(key)
        page.keyboard.type('{"inputs": [0]}')
        page.keyboard.press("Control+Enter")
        expect(reply_of(page).locator(".tensor")).to_have_text(["outputfloat64[]1"])

    def test_asks_for_the_key_until_it_is_right(self, page, guarded):
        page.goto(f"{guarded}/")
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Enter the key").click()
        enter_key(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong.")
        enter_key(page)
        expect(page.locator("figure path")).to_have_count(3)
        page.get_by_role("link", name="API reference").click()
        expect(page.locator("#operations-graphs-run_graph")).to_be_visible()

    def test_the_copied_code_runs(self, page, guarded):
        page.goto(f"{guarded}/#ops/Marked")
        enter_key(page)
        send(
            page, """{"inputs": [{"dtype": "float32", "data": [21, "NaN"]}], "attrs": {"label": "it's $(x) `y` \\""}}"""
        )
        command, program = copied(page, "curl"), copied(page, "Python")
        assert KEY not in command + program
        answer = orjson.loads(output_of("sh", "-c", command))
        assert (answer["outputs"][0]["data"], answer["gradients"][0]["data"]) == ([42, "NaN"], [2, 2])
        assert "array([42., nan], dtype=float32)" in output_of(sys.executable, "-c", program)

    def test_a_plugins_text_stays_text(self, page, guarded):
        page.goto(f"{guarded}/#ops/Marked")
        enter_key(page)
        for part in ("Summary", "Input", "Attribute"):
            expect(page.locator("main")).to_contain_text(f"{part} {MARKUP}")
        page.get_by_label("Search ops").fill("injected")
        expect(page.locator("#list a")).to_have_text([f"MarkedSummary {MARKUP}"])
        expect(page.locator("#injected, main img, nav img")).to_have_count(0)


@needs_chromium
class TestDocs:
    def test_runs_an_example_with_the_key_behind_the_prefix(self, page, guarded):
        page.goto(f"{guarded}/docs")
        enter_key(page)
        page.get_by_label("Show").select_option("Relu")
        page.reload()
        page.locator('[data-path="/v1/ops/Relu"]').click()
        with page.expect_response(f"{guarded}/v1/ops/Relu") as answered:
            page.get_by_role("button", name="Execute").click()
        assert answered.value.json()["outputs"][0]["data"] == [0, 0, 2]
        assert orjson.loads(output_of("sh", "-c", page.locator("pre.curl").inner_text())) == answered.value.json()

    def test_any_model_is_filled_in_with_a_request_that_runs(self, page, guarded):
        page.goto(f"{guarded}/docs#/models/gradient_model")
        enter_key(page)
        with page.expect_response(f"{guarded}/v1/models/stripes/gradient") as answered:
            page.get_by_role("button", name="Execute").click()
        assert np.any(answered.value.json()["gradients"][0]["data"])
        expect(page.get_by_label("Request content type").locator("option")).to_have_text(["application/json"])

    def test_a_plugins_text_stays_text(self, page, guarded):
        page.goto(f"{guarded}/docs#/marked%20ops/run_marked")
        enter_key(page)
        expect(page.locator(".opblock-description")).to_contain_text(f"Summary {MARKUP}")
        page.get_by_role("tab", name="Schema").first.click()
        page.get_by_role("button", name="Expand all").first.click()
        expect(page.locator(".opblock-section-request-body")).to_contain_text(f"Input {MARKUP}")
        expect(page.locator("#injected, main img")).to_have_count(0)


@needs_chromium
@pytest.mark.parametrize(("path", "heading"), [("/", "h1"), ("/docs", ".info .title")])
def test_follows_the_colour_scheme(page, server, path, heading):
    def brightness():
        colour = page.locator(heading).evaluate("element => getComputedStyle(element).color")
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    page.emulate_media(color_scheme="dark")
    page.goto(server.url + path)
    assert brightness() > 180
    page.emulate_media(color_scheme="light")
    page.reload()
    assert brightness() < 80

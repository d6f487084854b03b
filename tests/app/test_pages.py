"""The explorer and /docs in Chromium. The guarded service has a key and a plug-in, and lies behind a path prefix."""

import math
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import orjson
import pytest
from playwright.sync_api import expect, sync_playwright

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
        serving("--plugin", plugin, api_key=KEY) as server,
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


def output_of(*command):
    environment = os.environ | {"OPSERVE_API_KEY": KEY}
    return subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True, text=True).stdout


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
            f"X = -1Y = {0.5 * math.expm1(-1):.5g}∂Y/∂X = {0.5 * math.exp(-1):.5g}"
        )
        expect(reply_of(page)).to_contain_text("[-0.316060")
        assert orjson.loads(page.get_by_label("Request").input_value())["attrs"] == {"alpha": 0.5}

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
            "Log": 2,
            "Sum": 2,
            "Where": 2,
            "Gelu": 2,
            "Less": 1,
            "tanh_bp": 1,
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
        expect(reply_of(page)).to_contain_text(str(math.tanh(0.9))[:7])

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
        enter_key(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("That key is wrong.")
        enter_key(page)
        expect(page.locator("figure path")).to_have_count(2)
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
        page.locator('[data-path="/v1/ops/Relu"]').click()
        with page.expect_response(f"{guarded}/v1/ops/Relu") as answered:
            page.get_by_role("button", name="Execute").click()
        assert answered.value.json()["outputs"][0]["data"] == [0, 0, 2]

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

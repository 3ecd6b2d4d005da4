"""The report in a real browser: Chromium, driven through WebDriver on the loopback interface."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.request

import pytest
from conftest import Project, conclave, metrics, result_of
from posts import Posts, user, write_rows

HOSTILE = "<img src=x onerror=alert(1)>'\"&"


class Browser:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/session"
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1280,1000"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        wanted = {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}
        self.url += "/" + self.call("", {"capabilities": wanted})["sessionId"]

    def call(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(opener.open(request, timeout=120))["value"]

    def value_of(self, expression):
        return self.call("/execute/sync", {"script": f"return {expression}", "args": []})

    def point_at(self, expression):
        element = self.value_of(f"(e => (e.scrollIntoView({{block: 'center'}}), e))({expression})")
        move = {"type": "pointerMove", "origin": element, "x": 0, "y": 0}
        self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": [move]}]})

    def shown(self, selector):
        """The text of each such element that takes up room on the page."""
        every = f"[...document.querySelectorAll({selector!r})]"
        return self.value_of(
            f"{every}.filter(e => e.getBoundingClientRect().width).map(e => e.textContent)"
        )


@contextlib.contextmanager
def open_page(page):
    with subprocess.Popen(
        ["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            lines = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            browser = Browser(next(filter(None, lines))[1])
            try:
                browser.call("/url", {"url": page.as_uri()})
                yield browser
            finally:
                browser.call("", method="DELETE")
        finally:
            driver.terminate()


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("report"))
    other = project.folder / "tags.txt"
    other.write_text("<a>&</a>" * 50)
    prose = shutil.copy(project.text, project.folder / "prose.txt")
    sweep = {
        "config": "tiny.yaml",
        "output": str(project.folder / "out"),
        "seeds": [1, 2],
        "set": {
            "data.validation": [str(prose), str(other)],
            "data.validation_names": ["prose", HOSTILE],
            "optimizer.schedule": "wsd",
            "train.eval_every": 5,
        },
        "points": [{"name": HOSTILE, "model.emb_dim": 8}],
    }
    (project.folder / "sweep.yaml").write_text(json.dumps(sweep))
    points = result_of("sweep", project.folder / "sweep.yaml")["points"]
    project.runs = [project.folder / "out" / point["folder"] for point in points]
    project.page = project.folder / "report.html"
    conclave("report", project.folder / "out", "--output", project.page)
    return project


def test_the_page_has_no_script_and_fetches_nothing(swept):
    html = swept.page.read_text()
    assert not re.search(r"<script|<img|url\(|href=\"(?!data:,)", html)
    for name in ["learning-rate-by-tokens", "gradient-norm-by-tokens-log", "set-bits-2-by-tokens"]:
        assert f"id='{name}'" in html
    assert "class='band'" in html and "The tokens that each expert favours in layer 1" in html


def test_a_sweeps_curves_share_one_legend(swept):
    page, charts = swept.folder / "two.html", swept.folder / "charts"
    conclave("report", *swept.runs, "--output", page, "--charts", charts)
    legend = re.search(r"<div class='legend'>(.*?)</div>", page.read_text())[1]
    assert legend.count("<span>") == 2 and "h44' fill" not in page.read_text().replace(legend, "")
    assert (charts / "loss-by-tokens.svg").read_text().count("h44' fill") == 2


def test_a_fine_tunes_page_opens_with_its_progress_and_shows_answers_as_text(project):
    posts = Posts(project)
    rows = [{"prompt": user(HOSTILE), "answer": "<b>x"}]
    questions = write_rows(project.folder / "quiz.jsonl", rows)
    options = [f"data.answers={questions}", "data.validation_fraction=0.1", "answers.max_tokens=5"]
    pages = {}
    for name, keys in {"tuned": options, "grpo": posts.options["grpo"]}.items():
        page = project.folder / f"{name}.html"
        conclave("report", posts.train(name, *keys, "train.steps=3"), "--output", page)
        pages[name] = page.read_text()
    figures = {name: re.findall(r"<figure id='([^']*)'", html) for name, html in pages.items()}
    assert figures["tuned"][:2] == ["loss-by-step", "scores-by-step"]
    assert not {"throughput", "final-validation-loss", "loss-by-compute"} & set(figures["tuned"])
    assert re.search(r"Prompt.*Reference.*Step 0, reward 0.*Step 3, reward 0", pages["tuned"], re.S)
    assert (
        not re.search("<script|<img|<b>x", pages["tuned"]) and "Settings that" not in pages["tuned"]
    )
    wanted = {"reward", "completion_tokens", "entropy", "flat_group_share"}
    assert {f"{key}-by-step" for key in wanted} <= set(figures["grpo"])
    assert "Completions that were trained on" in pages["grpo"]


COLLIDING_LABELS = """[...document.querySelectorAll('svg')].flatMap(chart => {
  const texts = [...chart.querySelectorAll('text')];
  const meet = (a, b) =>
    a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 2 && b.top < a.bottom - 2;
  return texts.filter((text, i) => texts.slice(0, i).some(
    other => meet(text.getBoundingClientRect(), other.getBoundingClientRect())
  )).map(text => text.textContent)
})"""


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="this needs Chromium and its driver")
def test_a_browser_shows_values_under_the_pointer_and_users_text_as_text(swept):
    with open_page(swept.page) as browser:
        assert browser.value_of("performance.getEntriesByType('resource').length") == 0
        assert browser.value_of("document.images.length") == 0
        assert browser.value_of(COLLIDING_LABELS) == []
        assert HOSTILE in browser.shown("th")
        assert f"On {HOSTILE}, at step 10" in browser.shown("figcaption")
        assert re.search('"[<>&]" \\d+%', browser.value_of("document.body.textContent"))

        assert not browser.shown(".point text") and not browser.shown("#loss-by-tokens")
        browser.point_at("document.querySelectorAll('#loss-by-tokens-log .point')[3]")
        low, high = sorted(metrics(run, "loss")[3] for run in swept.runs)
        assert browser.shown(".point text") == [
            f"{HOSTILE}: step 4",
            f"{(low + high) / 2:.4g} ({low:.4g} to {high:.4g}) at 384 training tokens",
        ]
        browser.value_of("document.getElementById('log').click()")
        assert browser.shown("#loss-by-tokens") and not browser.shown("#loss-by-tokens-log")

        browser.point_at("document.querySelectorAll('#load-1 .point')[7]")
        count = metrics(swept.runs[0], "expert_tokens")[-1][1][2]
        place, load = browser.shown(".point text")
        assert place == "layer 1, expert 2" and load.startswith(f"{count} token")


def test_a_sweep_of_sizes_and_lengths_gets_the_law_that_fit_finds(project):
    grid = "{model.emb_dim: [8, 16, 32], train.steps: [10, 20, 40]}"
    file = project.folder / "sweep.yaml"
    file.write_text(f"config: tiny.yaml\nset: {{optimizer.schedule: wsd}}\ngrid: {grid}\n")
    out, page = project.folder / "out", project.folder / "page.html"
    conclave("sweep", file, f"output={out}", "train.precision=fp32")
    fitted = result_of("fit", out)
    assert result_of("fit", out / "results.csv")["formula"] == fitted["formula"]
    conclave("report", out, "--output", page)
    assert fitted["formula"] in page.read_text() and ">frontier<" in page.read_text()

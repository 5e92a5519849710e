"""`report --html`: what the page holds, and what a browser makes of it."""

import json
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from mpkspec.trace.colours import op_colour
from mpkspec.trace.file import save_trace
from mpkspec.trace.format import SourceFile
from mpkspec.tui.look import LIGHT
from tests.compatibility.test_traces import TWO_RANKS
from tests.compatibility.test_traces_v2 import MIXED
from tests.debugger.conftest import FIRST_DEMO, HANG
from tests.debugger.small import small_trace

MARKUP = "</script><img src=x><!--{{7*7}}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.by_id, self._id = [], set(), "", {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)
        self._id = dict(attributes).get("id", self._id)

    def handle_data(self, data):
        self.by_id[self._id] = self.by_id.get(self._id, "") + data
        self.text += data * (self.lasttag not in ("script", "style"))

    def assert_stands_alone(self):
        assert self.tags.count("script") == 2 and not {"img", "link", "iframe"} & set(self.tags)
        assert not {"src", "href"} & self.attributes


def write(cli, path, *arguments):
    assert cli("report", *arguments, "--html", path)[0] == 0
    return Page(path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("subject", "words"),
    [
        ([FIRST_DEMO, "--kind", "wide"], ["too few jobs", "x its bound", "layer 8"]),
        ([TWO_RANKS, "--step", 1], ["communication", "decode step 1 of 2"]),
        ([MIXED, "--against", MIXED], ["measured on the CPU", "No change"]),
        ([HANG], ["Event 108 had 127 of its 128 signals", "never ended"]),
    ],
)
def test_the_page_of_each_kind_of_trace(cli, tmp_path, subject, words):
    page = write(cli, tmp_path / "p.html", *subject)
    page.assert_stands_alone()
    assert all(word in page.text for word in words) and {"canvas", "rect"} <= set(page.tags)
    data, _ = json.JSONDecoder().raw_decode(page.by_id["data"])
    ends = [free + sum(data["spent"][5 * t : 5 * t + 5]) for t, free in enumerate(data["free"])]
    assert max(ends) == ends[data["path"][-1]] == data["length"]


def test_an_op_has_the_viewer_s_colour_on_every_page(cli, tmp_path):
    for subject in (FIRST_DEMO, TWO_RANKS):
        page = write(cli, tmp_path / "p.html", subject)
        data, _ = json.JSONDecoder().raw_decode(page.by_id["data"])
        colour = data["colours"][data["names"].index("attention")]
        assert colour == LIGHT.op(op_colour("attention"))


@pytest.fixture
def marked_up(cli, tmp_path):
    """The page of a trace in which every name and line is markup, against one in which none is."""
    trace = small_trace()
    source = SourceFile(name="<img src=y>.yaml", text="\n".join([f'"{MARKUP}'] * 4))
    ops = tuple(op.model_copy(update={"name": f"`{MARKUP}{op.name}"}) for op in trace.manifest.ops)
    names = {"spec": MARKUP, "device": MARKUP, "sources": (source,), "ops": ops}
    save_trace(replace(trace, manifest=trace.manifest.model_copy(update=names)), tmp_path / "t")
    save_trace(trace, tmp_path / "other")
    write(cli, path := tmp_path / "p.html", tmp_path / "t", "--against", tmp_path / "other")
    return path


def test_names_stay_text(marked_up):
    page = Page(marked_up.read_text("utf-8"))
    page.assert_stands_alone()
    assert "<img src=y>.yaml:1" in page.text and f'+"{MARKUP}' in page.text
    data, _ = json.JSONDecoder().raw_decode(page.by_id["data"])
    assert data["names"][0] == f"`{MARKUP}a"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_timeline(marked_up, tmp_path):
    # As root, which CI often is, Chromium starts only without its sandbox.
    options = "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"
    command = "chromium", *options, f"--user-data-dir={tmp_path}/profile", marked_up.as_uri()
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=300).stdout)
    page.assert_stands_alone()
    assert page.by_id["window"].startswith("0 µs to ")
    assert MARKUP in page.by_id["legend"]

"""Pictures and tables, in notebooks and in files."""

import html
import itertools
import random
import re
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import numpy as np
import pytest

import taskgraph as tg
from taskgraph.pictures.layout import BOX_HEIGHT, lay_out
from taskgraph.trace.bars import bars_of
from taskgraph.trace.records import Span
from tests.kernels import add_one
from tests.trace.programs import AWKWARD, AWKWARD_SHOWN, chunk_graph, estimated_loop


def picture_in(page):
    """The texts that show, and those that appear on hover."""
    root = ElementTree.fromstring(re.search("<svg.*</svg>", page, re.DOTALL)[0])
    return [[each.text for each in root.iterfind(f".//{{*}}{tag}")] for tag in ("text", "title")]


@pytest.fixture(scope="module")
def shown():
    """One of everything that displays itself, with an awkward name wherever a user can give one."""
    graph = tg.Graph()
    x = graph.buffer(64, "f4", name=AWKWARD)
    graph.copy_in(x, graph.input(AWKWARD))
    graph.compute(add_one(data=x), threads=64, name=AWKWARD)
    graph.copy_out(x, graph.output("y"), name="$a$")
    plan = graph.compile()
    with tg.Scheduler() as gpu:
        with gpu.trace(per_kernel=True) as trace:
            gpu.run(plan, {AWKWARD: np.zeros(64, "f4")})
        kept = gpu.buffer(256, "f4", name=AWKWARD)
        memory = gpu.memory()
        gpu.free(kept)
    things = {"graph": graph, "plan": plan, "trace": trace, "summary": trace.summary(), "memory": memory}
    return things | {"estimate": plan.estimate(tg.Profile(), trace), "stats": gpu.stats()}


@pytest.mark.parametrize("extra", [True, False], ids=["with the extra", "without"])
@pytest.mark.parametrize("what", ["graph", "plan", "trace", "estimate", "summary", "memory"])
def test_names_stay_text_and_nothing_is_fetched(shown, what, extra, monkeypatch):
    if not extra:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = shown[what]._repr_html_()
    assert AWKWARD_SHOWN in html.unescape(page)
    assert not re.search(r'<img|<script|<style|href="[^#]|url\([^#]|[\x00\x1b\udc80]', page)
    drawn = what not in ("summary", "memory")
    assert ("<svg" in page) == (drawn and extra)
    assert (".[plot]" in page) == (drawn and not extra)
    assert extra or "<table" in page


def test_stats_are_a_table(shown):
    cells = re.findall("<td[^>]*>(.*?)</td>", shown["stats"]._repr_html_())
    table = dict(zip(cells[::2], cells[1::2], strict=True))
    assert (len(table), table["kernels_executed"], table["total_data_transferred"]) == (18, "1", "512 B")


@pytest.mark.parametrize("what", ["graph", "plan", "trace"])
def test_pictures_save_whatever_the_users_own_style(shown, what, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        for name in ("a.svg", "a.PNG", "a.html"):
            shown[what].save_picture(tmp_path / name)
        assert matplotlib.rcParams["text.usetex"]
    assert matplotlib.image.imread(tmp_path / "a.PNG")[..., :3].std() > 0.05
    for name in ("a.svg", "a.html"):
        page = (tmp_path / name).read_text(encoding="utf-8")
        assert "light dark" in page
        assert "currentColor" in page
        assert any(tip.startswith("$a$\n") and "test_pictures.py:" in tip for tip in picture_in(page)[1])


def test_a_refused_picture_leaves_the_file_alone(shown, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "igraph", None)
    for name, reason in (("a.pdf", ".svg, .png or .html"), ("a.svg", "needs igraph")):
        (tmp_path / name).write_text("mine")
        with pytest.raises(tg.UsageError, match=reason):
            shown["graph"].save_picture(tmp_path / name)
        assert (tmp_path / name).read_text() == "mine"


def test_a_small_graph_shows_every_node_and_edge():
    texts, tips = picture_in(chunk_graph(4)._repr_html_())
    assert {f"{verb} {i}" for verb in ("in", "add", "out") for i in range(4)} <= set(texts)
    assert tips.count("read after write") == 8


def test_a_loop_of_ten_thousand_nodes_folds_into_its_lines():
    texts, _ = picture_in(chunk_graph(3334)._repr_html_())
    assert {"in #", "add #", "out #", "3,334 \N{MULTIPLICATION SIGN} compute"} <= set(texts)


def test_a_tangle_from_many_lines_folds_too():
    chance, graph, steps = random.Random(0), tg.Graph(), []
    for line in range(300):
        after = chance.sample(steps, min(len(steps), 3))
        steps.append(eval(compile("graph.host(int, after=after)", f"file {line}", "eval"), locals()))
    texts, _ = picture_in(graph._repr_html_())
    assert sum(int(text.split()[0]) for text in texts if text.endswith(" host")) == 300
    assert len(texts) < 30


@pytest.mark.parametrize("seed", range(20))
def test_boxes_never_overlap_and_arrows_join_them(seed):
    chance = random.Random(seed)
    widths = [chance.uniform(40, 180) for _ in range(chance.randint(2, 60))]
    arrows = list({tuple(chance.sample(range(len(widths)), 2)) for _ in range(chance.randrange(90))})
    layout = lay_out(widths, arrows)
    halves = np.array([(width, BOX_HEIGHT) for width in widths]) / 2
    for a, b in itertools.combinations(range(len(widths)), 2):
        assert (abs(layout.centres[a] - layout.centres[b]) >= halves[a] + halves[b]).any()
    for arrow in arrows:
        for box, point in zip(arrow, layout.curves[arrow][[0, -1]], strict=True):
            assert (abs(point - layout.centres[box]) <= halves[box] + 1e-6).all()


def test_ten_thousand_spans_become_a_bounded_number_of_bars():
    chance, spans = random.Random(0), []
    for number in range(10_000):
        start = chance.random()
        end = start + chance.choice([0, 1e-4, 0.2]) * chance.random()
        spans.append(Span(number, f"step {number}", "host", 0, 0, start, end, "host"))
    bars = bars_of(spans, grain=1 / 300)
    assert sorted(span.id for bar in bars for span in bar.spans) == list(range(10_000))
    assert all(bar.started <= span.started <= span.ended <= bar.ended for bar in bars for span in bar.spans)
    assert len(tg.Trace(["card"], None, False, spans)._repr_html_()) < 1_000_000


def test_an_estimated_timeline_claims_no_measurement():
    texts, tips = picture_in(estimated_loop(0.004)._repr_html_())
    assert any(text.startswith("Estimate: 24 nodes") for text in texts)
    assert all("not measured" in text for text in texts + tips if "measured" in text)


@pytest.mark.parametrize(
    "empty", [tg.Graph(), tg.Graph().compile(), tg.Trace(["card"], None, False)], ids=repr
)
def test_nothing_draws_too(empty):
    assert any(text.startswith("0 nodes") for text in picture_in(empty._repr_html_())[0])

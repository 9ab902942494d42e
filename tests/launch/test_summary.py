import json
import tracemalloc
from html.parser import HTMLParser

from globalmode.comm.source import Source
from globalmode.comm.tracing import Collective, Fallback, Work
from globalmode.launch.report import render
from globalmode.launch.summary import summarize
from globalmode.launch.tally import MOST_SITES, Tally


def tally_of(*events):
    tally = Tally()
    for event in events:
        tally.add(event)
    return Tally.from_json(json.loads(json.dumps(tally.to_json())))


def test_summary_adds_bytes_over_ranks_but_not_calls():
    line = Source("/env/site-packages/library/model.py", 3)
    events = [Work(9996, 4998, True, line), Work(4, 4, False, line), Collective("all_gather", "", 600, line)]
    events += [Fallback("aten.rare", line)] + [Fallback("aten.common", line)] * 2
    assert summarize([tally_of(*events), tally_of(*events)]) == (
        "2 ranks, 99% of the arithmetic split, 1.2 kB moved, "
        "3 fallbacks (mostly aten.common at library/model.py:3)."
    )


def test_summary_without_work_or_peers():
    assert "with global_mode():" in summarize([tally_of(), tally_of()])
    assert "-n 2" in summarize([tally_of(Work(8, 8, False, Source("a.py", 1)))])


def test_memory_is_bounded_and_totals_stay_exact():
    tally = Tally()

    def add(lines):
        for line in lines:
            tally.add(Collective("all_gather", f"float32[{line}]", 2, Source("<generated>", line)))

    add(range(2 * MOST_SITES))
    tracemalloc.start()
    add(range(2 * MOST_SITES, 10 * MOST_SITES))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert tally.bytes_sent == 20 * MOST_SITES


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_escaped_and_costliest_first(tmp_path):
    markup = '<img src=x onerror="alert(1)">'
    script = tmp_path / f"{markup}.py"
    script.write_text(f"cheap()\ncostly('{markup} &amp;')\n")
    cheap, costly = Source(str(script), 1), Source(str(script), 2)
    events = [Collective("all_gather", markup, 10, cheap), Fallback("aten.often", cheap)] * 3
    events += [Collective(markup, "", 5000, costly), Fallback("aten.once", costly), Work(8, 8, False, costly)]
    page = Page(render(f"run {markup}", [tally_of(*events)] * 2))
    assert not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert page.text.index(f"costly('{markup} &amp;')") < page.text.index("cheap()")
    assert page.text.index("aten.once") < page.text.index("aten.often")
    assert f"{script}:2" in page.text and "10 kB" in page.text

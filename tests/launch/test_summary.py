import json
import tracemalloc
from html.parser import HTMLParser

from globalmode.comm.source_lines import SourceLine
from globalmode.comm.tracing import Collective, Fallback, Mapped, Work
from globalmode.launch.report.page import render
from globalmode.launch.report.summary import summarize
from globalmode.launch.report.tally import MOST_SITES, Tally


def tally_of(*events):
    tally = Tally()
    for event in events:
        tally.add(event)
    return Tally.from_json(json.loads(json.dumps(tally.to_json())))


def test_summary_adds_bytes_over_ranks_but_not_calls():
    line = SourceLine("/env/site-packages/library/model.py", 3)
    events = [Work(9996, 4998, True, line), Work(4, 4, False, line), Collective("all_gather", "", 600, line)]
    events += [Fallback("aten.rare", line)] + [Fallback("aten.common", line)] * 2
    assert summarize([tally_of(*events), tally_of(*events)]) == (
        "2 ranks, 99% of the arithmetic split, 1.2 kB moved, "
        "3 fallbacks (mostly aten.common at library/model.py:3). The busiest rank did 50% of the arithmetic."
    )


def sharing(*parts, repeated=0):
    """The tallies of ranks that split some work into `parts`, and all do `repeated` besides."""
    line = SourceLine("a.py", 1)
    whole = Work(repeated, repeated, False, line)
    return [tally_of(Work(sum(parts), part, True, line), whole) for part in parts]


def test_idle_ranks_are_named_though_nearly_all_was_split():
    tallies = sharing(455, 455, 0, 0, repeated=90)
    line = summarize(tallies)
    assert "91% of the arithmetic split" in line
    assert "The busiest rank did 54% of the arithmetic. Ranks 2, 3 were idle" in line
    text = Page(render("run", tallies)).text
    assert "54% at best 25%done by the busiest rank" in text and "Ranks 2, 3 were idle" in text


def test_a_followers_count_of_rehearsals_does_not_hide_the_leaders_own_work():
    line = SourceLine("a.py", 1)
    leader, follower = sharing(3, 3)
    leader.add(Work(2, 2, False, line))
    follower.add(Work(6, 3, True, line))
    assert "75% of the arithmetic split" in summarize([leader, follower])


def test_uneven_work_is_pointed_out_only_where_it_is_costly():
    assert "Rank 0 did 1.6 times an even share" in summarize(sharing(2, 1, 1, 1))
    assert summarize(sharing(2, 1)).endswith("did 66% of the arithmetic.")


def test_work_on_some_ranks_is_not_said_to_be_repeated():
    line = SourceLine("a.py", 1)
    mine, others = Work(8, 8, False, line), Work(8, 0, False, line)
    assert summarize([tally_of(mine, others)] * 2).endswith("did 50% of the arithmetic.")
    assert "did 100% of the arithmetic. Rank 1 was idle" in summarize([tally_of(mine), tally_of(others)])
    encoder, denoiser = (
        tally_of(mine, Work(800, 0, False, line)),
        tally_of(others, Work(800, 800, False, line)),
    )
    assert summarize([encoder, denoiser]).endswith("did 99% of the arithmetic.")


def test_advice_blames_a_fallback_at_the_same_line_and_not_the_batch():
    line = SourceLine("a.py", 1)
    work = [Work(8, 8, False, line)] * 3
    blamed = summarize([tally_of(*work, Fallback("TorchScript", line))] * 2)
    assert "TorchScript at that line is a fallback" in blamed and "batch" not in blamed
    unknown = summarize([tally_of(*work, Fallback("aten.rare", SourceLine("a.py", 2)))] * 2)
    assert "gm.map(function, items)" in unknown and "changes seeded draws" in unknown


def test_summary_of_items():
    mapped = Mapped({0: (3, 4.0), 1: (5, 2.0)}, 4.0)
    assert summarize([tally_of(mapped, mapped), tally_of()]) == (
        "2 ranks, 100% of the arithmetic split, 0 B moved, no fallbacks. "
        "gm.map ran 16 items in 8.0 s, 6 to 10 on each rank, and kept the ranks 75% busy."
    )
    assert "2 ranks, 0% of the arithmetic split" in summarize(
        [tally_of(Mapped({0: (1, 1.0)}, 1.0)), tally_of()]
    )
    whole = Work(8, 8, False, SourceLine("a.py", 1))
    assert "0% of the arithmetic split outside gm.map" in summarize([tally_of(whole, mapped), tally_of()])


def test_summary_without_work_or_peers():
    assert "with global_mode():" in summarize([tally_of(), tally_of()])
    assert "-n 2" in summarize([tally_of(Work(8, 8, False, SourceLine("a.py", 1)))])


def test_memory_is_bounded_and_totals_stay_exact():
    tally = Tally()

    def add(lines):
        for line in lines:
            tally.add(Collective("all_gather", f"float32[{line}]", 2, SourceLine("<generated>", line)))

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
    cheap, costly = SourceLine(str(script), 1), SourceLine(str(script), 2)
    events = [Collective("all_gather", markup, 10, cheap), Fallback("aten.often", cheap)] * 3
    events += [Collective(markup, "", 5000, costly), Fallback("aten.once", costly), Work(8, 8, False, costly)]
    page = Page(render(f"run {markup}", [tally_of(*events)] * 2))
    assert not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert page.text.index(f"costly('{markup} &amp;')") < page.text.index("cheap()")
    assert page.text.index("aten.once") < page.text.index("aten.often")
    assert f"{script}:2" in page.text and "10 kB" in page.text

"""`run --report`: one self-contained HTML page."""

import linecache
import os
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path

from globalmode.atomic_write import write_atomically
from globalmode.launch.job import LaunchError
from globalmode.launch.report.summary import (
    advice,
    busiest_share,
    mapped,
    merged,
    percent,
    plural,
    short,
    size,
    split_fraction,
)
from globalmode.launch.report.tally import Site, Tally

MOST_ROWS = 100

_STYLE = """
:root { color-scheme: light dark; --soft: #8883; --dim: #777; --split: #2b7bd6; --whole: #d98a1f }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin-bottom: .2rem }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .2rem }
p { margin: .2rem 0 .7rem }
code { font: 13px ui-monospace, monospace; overflow-wrap: anywhere }
.dim { color: var(--dim) }
small { display: block; color: var(--dim); overflow-wrap: anywhere }
.figures { display: flex; flex-wrap: wrap; gap: .8rem; margin: 1.2rem 0 }
.figures div { flex: 1 0 10rem; border: 1px solid var(--soft); border-radius: 6px; padding: .6rem .9rem }
.figures b { display: block; font-size: 1.6rem }
.figures i { font: 13px system-ui, sans-serif; color: var(--dim); white-space: nowrap }
.advice { border-left: 4px solid var(--whole); background: #d98a1f22; padding: .6rem .9rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .4rem .6rem; border-bottom: 1px solid var(--soft) }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.bar { display: flex; min-width: 8rem; height: .8rem; margin-top: .3rem; background: var(--soft) }
.split { background: var(--split) }
.whole { background: var(--whole) }
.key { display: inline-block; width: .7rem; height: .7rem }
"""


def require_writable(path: Path) -> None:
    """Better to hear of it before a long run than after."""
    if path.is_dir():
        raise LaunchError(f"--report {path} is a folder. Name a file, as in {path / 'report.html'}.")
    folder = path.resolve().parent
    if not path.exists() and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise LaunchError(f"cannot write --report {path}: {folder} is not a folder that you can write to.")


def write_report(path: Path, command: str, tallies: Sequence[Tally]) -> None:
    try:
        write_atomically(path, render(command, tallies))
    except OSError as error:
        raise LaunchError(f"the script ended well, but --report {path} failed: {error.strerror}.") from None


def render(command: str, tallies: Sequence[Tally]) -> str:
    collectives = merged(tally.collectives for tally in tallies)
    fallbacks = merged(tally.fallbacks for tally in tallies)
    unsplit = merged(tally.unsplit for tally in tallies)
    even = percent(1 / len(tallies))
    figures = {
        "of the arithmetic split": percent(split_fraction(tallies)),
        "done by the busiest rank": f"{percent(busiest_share(tallies))} <i>at best {even}</i>",
        "moved between ranks": size(sum(tally.bytes_sent for tally in tallies)),
        "collectives": f"{sum(site.calls for site in collectives):,}",
        "fallbacks": f"{sum(site.calls for site in fallbacks):,}",
    }
    # A fallback costs what was gathered for it, at its own line.
    moved_at = dict.fromkeys((site.source for site in collectives + fallbacks), 0)
    for site in collectives:
        moved_at[site.source] += site.amount
    for site in fallbacks:
        site.amount = moved_at[site.source]
    fallbacks.sort(key=lambda site: -site.amount)
    hint = advice(tallies)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>globalmode: {escape(command)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>globalmode report</h1>
<p class="dim"><code>{escape(command)}</code> on {plural(len(tallies), "rank")}</p>
<div class="figures">{"".join(f"<div><b>{value}</b>{name}</div>" for name, value in figures.items())}</div>
{f'<p class="advice">{escape(hint)}</p>' if hint else ""}
{f"<p>{mapped(tallies)}</p>" if tallies[0].items else ""}
<h2>Work per rank</h2>
<p class="dim">Convolution, matmul and attention. A full bar is what one process would do:
<i class="key split"></i> this rank's part of the split work,
<i class="key whole"></i> work that was not split.</p>
{_ranks(tallies)}
<h2>How each model was spread</h2>
<p class="dim">The cuts that were chosen for its convolutions, matmuls and attention. A model that was only
given inputs that were split already is not listed.</p>
{_spreads(tallies[0])}
<h2>Collectives</h2>
<p class="dim">By source line, most bytes first. Bytes are summed over the ranks.</p>
{_sites(collectives, "Collective", "Moved", size)}
<h2>Fallbacks</h2>
<p class="dim">Ops with no layout rule, which ran whole on gathered inputs.</p>
{_sites(fallbacks, "Op", "Moved at this line", size)}
<h2>Work that was not split</h2>
<p class="dim">It ran whole on each rank that took part. Common causes are a batch of one row, an input that
had been gathered, and a fallback at the same line.</p>
{_sites(unsplit, "", "Mean per rank", lambda flops: size(flops / len(tallies), "FLOP"))}
<h2>Programs</h2>
<p class="dim">Calls of modules that were replayed without running their Python.</p>
{_replays(tallies[0])}
<p class="dim">Modules whose calls recurred but ran op by op. Their children may have been replayed.</p>
{_refusals(merged(tally.refusals for tally in tallies))}
</body>
</html>
"""


def _ranks(tallies: Sequence[Tally]) -> str:
    rows, flops = [], max(tally.flops for tally in tallies) or 1
    has_device = any(tally.peak_device_bytes for tally in tallies)
    for rank, tally in enumerate(tallies):
        whole = tally.own_unsplit_flops
        numbers = [
            percent(tally.own_flops / flops),
            size(tally.own_flops, "FLOP"),
            size(tally.bytes_sent),
            f"{tally.cpu_seconds:.1f} s",
            size(tally.peak_host_bytes),
            *[size(tally.peak_device_bytes)] * has_device,
        ]
        rows.append([str(rank), _bar(split=(tally.own_flops - whole) / flops, whole=whole / flops), *numbers])
    headings = ["Rank", "Work", "Share", "Arithmetic", "Sent", "CPU time", "Peak memory on the host"]
    return _table(headings + ["Peak memory on the GPU"] * has_device, rows, numbers_from=2)


def _sites(sites: Sequence[Site], name: str, amount: str, show: Callable[[int], str]) -> str:
    if not sites:
        return "<p>None.</p>"
    rows = []
    for site in sites[:MOST_ROWS]:
        code = linecache.getline(site.source.file, site.source.line).strip()[:200]
        trail = " &larr; ".join(escape(short(line)).replace("/", "/<wbr>") for line in site.lines)
        what = [f"{escape(site.name)}<small>{escape(site.detail)}</small>"] if name else []
        rows.append([f"<code>{escape(code)}</code><small>{trail}</small>", *what, f"{site.calls:,}"])
        rows[-1].append(show(site.amount))
    headings = list(filter(None, ["Line", name, "Calls", amount]))
    rest = f'<p class="dim">And {len(sites) - MOST_ROWS:,} cheaper lines.</p>' * (len(sites) > MOST_ROWS)
    return _table(headings, rows, numbers_from=len(headings) - 2) + rest


def _spreads(tally: Tally) -> str:
    rows = [[escape(module), escape("; ".join(ways))] for module, ways in tally.spreads.items()]
    return _table(["Model", "Cut"], rows[:MOST_ROWS], numbers_from=2) if rows else "<p>None.</p>"


def _replays(tally: Tally) -> str:
    rows = [[escape(module), f"{calls:,}"] for module, calls in sorted(tally.replays.items())]
    return _table(["Module", "Replays"], rows[:MOST_ROWS], numbers_from=1) if rows else "<p>None.</p>"


def _refusals(sites: Sequence[Site]) -> str:
    rows = [[escape(site.name), escape(site.detail), escape(short(site.source))] for site in sites]
    return (
        _table(["Module", "Why", "Called at"], rows[:MOST_ROWS], numbers_from=3) if rows else "<p>None.</p>"
    )


def _bar(**parts: float) -> str:
    spans = (f'<span class="{name}" style="width:{share:.1%}"></span>' for name, share in parts.items())
    return f'<div class="bar">{"".join(spans)}</div>'


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, numbers_from: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        opening = [f"<{tag}>"] * numbers_from + [f'<{tag} class="number">'] * (len(cells) - numbers_from)
        return f"<tr>{''.join(f'{start}{cell}</{tag}>' for start, cell in zip(opening, cells))}</tr>\n"

    return f"<table>\n{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"

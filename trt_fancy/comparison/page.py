"""The comparison as one self-contained HTML page. Every name from the model is escaped."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from trt_fancy.comparison import tables
from trt_fancy.comparison.metrics import RATIO_EDGES
from trt_fancy.comparison.report import Comparison, OutputReport

_STYLE = """
:root { color-scheme: light dark; --ours: #2f7ed8; --plain: #e08a1e }
:root { --bad: #d33; --good: #1a8a4a; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto }
body { padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin-top: 2rem; font-size: 1.15rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid var(--line); text-align: right }
th:first-child, td:first-child { text-align: left }
.pair { display: flex; flex-wrap: wrap; gap: 1.5rem; align-items: start }
.pair td, .pair th { white-space: nowrap } .pair svg { width: 25rem }
.pair td:last-child { white-space: normal; max-width: 12rem }
.pass { color: var(--good) } .fail, tr.suspect { color: var(--bad); font-weight: 600 }
.finding, .warning { border-left: 4px solid var(--bad); padding: .3rem .8rem; background: #8881 }
.warning { border-color: var(--plain) } .note { opacity: .75; margin: .3rem 0 }
svg { max-width: 100% } svg text { fill: currentColor; font-size: 11px }
svg line { stroke: var(--line) } .beyond { fill: var(--bad); opacity: .08 }
svg line.limit { stroke: var(--bad); stroke-dasharray: 4 3 }
.search { border-left: 4px solid var(--good); padding: .3rem .8rem; background: #8881 }
dl { display: grid; grid-template-columns: max-content auto; gap: .2rem 1rem } dd { margin: 0 }
dt { opacity: .75 } dd { font-family: ui-monospace, monospace; font-size: .9em }
.ours { fill: var(--ours) } .plain { fill: var(--plain) } .bad { fill: var(--bad) }
"""


def _table(header: Sequence[str], body: Iterable[Sequence[str]], suspect: str | None = None) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in header) + "</tr>"]
    for row in body:
        cells = "".join(
            f"<td{' class=fail' if cell == 'FAIL' else ''}>{escape(cell)}</td>" for cell in row
        )
        lines.append(f"<tr{' class=suspect' if row[0] == suspect else ''}>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, base: float, size: tuple[float, float], kind: str, tip: str) -> str:
    width, height = size
    box = f'x="{x:.1f}" y="{base - height:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {box}><title>{escape(tip)}</title></rect>'


def _histogram(output: OutputReport, baseline: str) -> str:
    """Each element has a tolerance of its own, so errors are drawn as shares of it."""
    both = (("plain", baseline, output.plain), ("ours", "ours", output.ours))
    series = [(kind, label, m) for kind, label, m in both if m and m.ratio_histogram]
    tallest = math.log10(1 + max((max(m.ratio_histogram) for *_, m in series), default=0)) or 1
    step = 380 / (len(RATIO_EDGES) + 1)
    limit = 10 + step * (RATIO_EDGES.index(1) + 1)
    parts = [
        f'<rect class="beyond" x="{limit}" y="20" width="{390 - limit}" height="150"/>',
        f'<line class="limit" x1="{limit}" x2="{limit}" y1="20" y2="174"/>',
        _text(limit + 5, 32, "beyond the tolerance", "start"),
        '<line x1="10" x2="390" y1="170" y2="170"/>',
        _text(200, 203, "error over allowed error (bar height: log of the count)"),
    ]
    for index, edge in enumerate((0, *RATIO_EDGES)):
        parts.append(_text(10 + index * step, 185, f"{edge:g}"))
    for slot, (kind, label, metrics) in enumerate(series):
        width = (step - 6) / len(series)
        parts.append(_bar(10 + 110 * slot, 12, (10, 10), kind, label))
        parts.append(_text(24 + 110 * slot, 11, label, "start"))
        for index, count in enumerate(metrics.ratio_histogram):
            size = width, 130 * math.log10(1 + count) / tallest
            tip = f"{count:,} of {metrics.total:,} elements"
            parts.append(_bar(13 + index * step + slot * width, 170, size, kind, tip))
    return (
        f'<svg viewBox="0 0 400 210" role="img" aria-label="error histogram">{"".join(parts)}</svg>'
    )


def _drift_chart(comparison: Comparison) -> str:
    def height(drift: float) -> float:
        return 20 * min(max(math.log10(max(drift, 1e-30)) + 8, 0.05), 8)

    parts = [_text(470, 195, "sites in graph order (bar height: drift from the original)")]
    for decade in range(-8, 1, 2):
        y = 175 - 20 * (decade + 8)
        parts += [
            f'<line x1="40" x2="900" y1="{y}" y2="{y}"/>',
            _text(35, y + 4, f"1e{decade}", "end"),
        ]
    step = min(860 / len(comparison.sites), 60)
    for index, site in enumerate(comparison.sites):
        kind = "bad" if site.name == comparison.suspect or site.non_finite else "ours"
        tall = height(1 if site.non_finite else site.drift)
        parts.append(
            _bar(42 + index * step, 175, (0.8 * step, tall), kind, f"{site.name}: {site.drift:.2e}")
        )
    return (
        f'<svg viewBox="0 0 900 200" role="img" aria-label="error by site">{"".join(parts)}</svg>'
    )


def _record(comparison: Comparison, command: str) -> str:
    """Lists what it takes to run the comparison again."""
    facts = {
        "Command": command,
        "Shapes": "; ".join(comparison.shapes),
        "Data": "given" if comparison.seed is None else f"random, seed {comparison.seed}",
        "Versions": ", ".join(f"{name} {number}" for name, number in comparison.versions.items()),
    }
    items = (f"<dt>{name}</dt><dd>{escape(fact)}</dd>" for name, fact in facts.items() if fact)
    return f"<h2>This run</h2><dl>{''.join(items)}</dl>"


def render_page(comparison: Comparison, title: str, command: str = "") -> str:
    verdict = "pass" if comparison.passed else "fail"
    parts = [
        f'<h1><span class="{verdict}">{verdict.upper()}</span> {escape(title)}</h1>',
        f"<p>{escape(tables.summary(comparison))}</p>",
    ]
    for kind, lines in (
        ("finding", comparison.findings),
        ("search", tables.search_lines(comparison)),
        ("warning", comparison.warnings),
        ("note", comparison.notes),
    ):
        parts += [f'<p class="{kind}">{escape(line)}</p>' for line in lines]
    for output in comparison.outputs:
        table = _table(tables.output_header(comparison), tables.output_rows(output))
        parts.append(
            f"<h2>Output {escape(output.name)}</h2>"
            f'<div class="pair">{table}{_histogram(output, comparison.baseline)}</div>'
        )
    if comparison.sites:
        table = _table(
            tables.SITE_HEADER, map(tables.site_row, comparison.sites), comparison.suspect
        )
        parts.append(f"<h2>Error by site</h2>{_drift_chart(comparison)}{table}")
    parts.append(_record(comparison, command))
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>trt-fancy compare: {escape(title)}</title>"
        f"<style>{_STYLE}</style>{''.join(parts)}</html>\n"
    )

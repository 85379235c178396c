"""Turns measurements into the tables and the chart of docs/performance.md."""

import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    bars: dict[str, dict[str, float]] = field(default_factory=dict)  # seconds, by workload and contender
    note: str = ""

    def markdown(self) -> str:
        rule = ["---"] + ["---:"] * (len(self.header) - 1)
        lines = ["| " + " | ".join(row) + " |" for row in (self.header, rule, *self.rows)]
        return "\n".join(lines + (["", self.note] if self.note else []))


def chart(bars: dict[str, dict[str, float]]) -> str:
    colours = ("#1668b8", "#8a8f98", "#c3c7cd")
    left, span, bar, group = 90, 500, 14, 56
    longest = max(seconds for times in bars.values() for seconds in times.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 {66 + group * len(bars)}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14" font-weight="bold">Training step time on two cores</text>',
    ]
    for index, contender in enumerate(next(iter(bars.values()))):
        x = left + 170 * index
        parts.append(f'<rect x="{x}" y="33" width="12" height="12" fill="{colours[index]}"/>')
        parts.append(f'<text x="{x + 17}" y="43">{escape(contender)}</text>')
    for row, (name, times) in enumerate(bars.items()):
        top = 62 + group * row
        parts.append(f'<text x="{left - 8}" y="{top + 25}" text-anchor="end">{escape(name)}</text>')
        for index, seconds in enumerate(times.values()):
            y, width = top + bar * index, span * seconds / longest
            parts.append(
                f'<rect x="{left}" y="{y}" width="{width:.0f}" height="{bar - 2}" fill="{colours[index]}"/>'
            )
            parts.append(f'<text x="{left + width + 5:.0f}" y="{y + 10}">{seconds * 1e3:.0f} ms</text>')
    return "\n".join([*parts, "</svg>\n"])


def write_to_docs(page: Path, section: str, table: Table) -> None:
    """Replaces what stands between the section's two marks."""
    marked = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, found = marked.subn(lambda match: f"{match[1]}{table.markdown()}\n{match[2]}", page.read_text())
    if not found:
        raise SystemExit(f"{page} has no <!-- {section} --> mark.")
    page.write_text(text)
    if table.bars:
        page.with_suffix(".svg").write_text(chart(table.bars))

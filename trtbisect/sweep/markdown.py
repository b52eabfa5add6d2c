"""summary.md, short enough for a CI job's page."""

from __future__ import annotations

from collections.abc import Sequence

from trtbisect.report.markdown import code
from trtbisect.sweep import wording
from trtbisect.sweep.document import Json
from trtbisect.text import visible

_MOST_ROWS = 50


def markdown_summary(document: Json) -> str:
    lines = [f"# TensorRT sweep: {wording.headline(document).lower()}", "", wording.tally(document), ""]
    if notices := wording.notices(document):
        lines += [*(f"- {_code(notice)}" for notice in notices[:_MOST_ROWS]), ""]
    cells = [
        [
            wording.verdict(cell),
            *(_entry(cell[part]) for part in ("model", "builder", "config")),
            "<br>".join(map(_entry, filter(None, [wording.cause(cell), *wording.remarks(cell)]))),
            _entry(cell["repro"] or ""),
        ]
        for cell in wording.noteworthy(document)
    ]
    groups = [
        [str(group["cells"]), group["change"], *map(_entry, (wording.cause(group), *_reduced(group)))]
        for group in document["groups"]
    ]
    lines += _table("Changes", ("Result", "Model", "Builder", "Config", "Detail", "Repro"), cells)
    lines += _table("Failures by cause", ("Cells", "Change", "Cause", "Reduced to", "Repro"), groups)
    return "\n".join(lines)


def _reduced(group: Json) -> tuple[str, str]:
    return wording.reduction(group), group["repro"] or ""


def _table(title: str, heads: Sequence[str], rows: list[list[str]]) -> list[str]:
    if not rows:
        return []
    lines = [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows[:_MOST_ROWS])]
    rest = [f"{len(rows) - _MOST_ROWS:,} more are in `index.html`.", ""] if len(rows) > _MOST_ROWS else []
    return [f"## {title}", "", *lines, "", *rest]


def _entry(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _code(text: str) -> str:
    """Only a code span keeps a name from becoming a link, an image or a mention."""
    text = " ".join(visible(text).split())
    return text and code(text)

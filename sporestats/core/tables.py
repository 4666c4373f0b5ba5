"""Summaries as 80-column text, HTML, LaTeX and CSV, with users' text escaped in each."""

import csv
import html
import io
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any

from statsmodels.iolib.summary import Summary as StatsmodelsSummary
from statsmodels.iolib.table import SimpleTable

Rows = list[list[str]]

# Limit on the length of a line of text: the width of statsmodels' summaries.
WIDTH = 78
# Limit on the rows of one LaTeX tabular, which cannot break across pages.
_MAX_LATEX_ROWS = 36
# Limit on the characters in a line of a LaTeX cell, which keeps a table within the page width.
_MAX_LATEX_CELL_WIDTH = 36
_COLUMN_SEPARATOR = "  "
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_GREEK += " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_SYMBOLS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True))
_SYMBOLS |= {"±": "pm", "≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
    | {sign: f"$\\{name}$" for sign, name in _SYMBOLS.items()}
)
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+@-](?!([\d.]+(e[+-]\d+)?|inf)$)")
_NONBREAKING_SPACE = "\0"


def format_number(value: float, digits: int = 3) -> str:
    """Significant digits, with an exponent only for very small or large values; NaN is blank."""
    if not math.isfinite(value) or value == 0:
        return "" if math.isnan(value) else f"{value + 0.0:g}"
    scientific = f"{value:.{digits - 1}e}"
    exponent = int(scientific.partition("e")[2])
    return f"{value:.{max(digits - 1 - exponent, 0)}f}" if -3 <= exponent < 6 else scientific


def _wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False) or [""]


def _escape_unprintable(value: Any) -> str:
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escape_html(text: str) -> str:
    # Notebooks typeset the text between two dollar signs in one text node as mathematics.
    return html.escape(text).replace("$", "<span>$</span>")


def _format_csv(rows: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    escaped = [["'" + c if _SPREADSHEET_FORMULA.match(c) else c for c in row] for row in rows]
    csv.writer(text, lineterminator="\n").writerows(escaped)
    return text.getvalue()


def _format_fact_lines(rows: Rows) -> list[str]:
    """Lay out rows of (label, value, label, value) as two columns that wrap independently."""
    width, sides = (WIDTH - 4) // 2, []
    for start in (0, 2):
        lines = []
        for name, value in (row[start : start + 2] for row in rows):
            if len(name) + len(value) < width:
                lines.append(name + value.rjust(width - len(name)))
            else:
                lines += _wrap_text(name, width)
                lines += [line.rjust(width) for line in _wrap_text(value, width - 2)]
        sides.append([line for line in lines if line.strip()])
    pairs = zip_longest(*sides, fillvalue="")
    return [f"{left:{width}}    {right}".rstrip() for left, right in pairs]


def _compute_widths(rows: Rows, align: str) -> list[int]:
    """Return column widths that fill `WIDTH`. Only left-aligned columns shrink and wrap."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = [j for j, side in enumerate(align) if side == "l"]
    right = [j for j, side in enumerate(align) if side == "r"]
    available = WIDTH - len(_COLUMN_SEPARATOR) * (len(widths) - 1)
    while sum(widths) > available and max(widths[j] for j in left) > 8:
        widths[max(left, key=widths.__getitem__)] -= 1
    unused = max(available - sum(widths), 0)
    for j in right:
        widths[j] += min(unused // len(right), 5)
    widths[left[-1]] += max(available - sum(widths), 0)
    return widths


def _format_column_lines(header: Rows, body: Rows, align: str) -> list[str]:
    widths = _compute_widths(header + body, align)
    padders = [str.ljust if side == "l" else str.rjust for side in align]

    def format_rows(rows: Rows) -> Iterator[str]:
        for row in rows:
            if len(row[0]) > widths[0] and align[1:2] == "r":
                # A long label reads better on a line of its own than in narrow pieces.
                yield from _wrap_text(row[0], WIDTH, " ")
                if not any(row := ["", *row[1:]]):
                    continue
            cells = [_wrap_text(cell, max(w, 2), " ") for cell, w in zip(row, widths, strict=True)]
            for parts in zip_longest(*cells, fillvalue=""):
                padded = (pad(c, w) for pad, c, w in zip(padders, parts, widths, strict=True))
                yield _COLUMN_SEPARATOR.join(padded).rstrip()

    return [*format_rows(header), *["-" * WIDTH] * bool(header), *format_rows(body)]


def _format_tabular(header: Rows, body: Rows, align: str) -> str:
    def format_rows(rows: Rows) -> Iterator[str]:
        for row in rows:
            cells = (_wrap_text(cell, _MAX_LATEX_CELL_WIDTH) for cell in row)
            for parts in zip_longest(*cells, fillvalue=""):
                yield " & ".join(part.translate(_LATEX_ESCAPES) for part in parts) + r" \\"

    rows = [*format_rows(header), *[r"\midrule"] * bool(header), *format_rows(body)]
    lines = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


class Table(SimpleTable):
    """A `SimpleTable` of text. Every output is rendered from its current cells and title.

    `align` has an "l" or "r" for each column, and starts with "l".
    """

    def __init__(self, rows: Sequence[Sequence[str]], headings: Sequence[str], align: str) -> None:
        super().__init__(rows, headings)
        self.align, self._holds_facts = align, not headings

    @classmethod
    def from_facts(cls, left: Mapping[str, str], right: Mapping[str, str] | None = None) -> "Table":
        """Return labels and values in two columns. Without `right`, `left` fills both."""
        sides = [[[f"{k}:", v] for k, v in side.items()] for side in (left, right or {})]
        if right is None:
            half = (len(left) + 1) // 2
            sides = [sides[0][:half], sides[0][half:]]
        return cls([a + b for a, b in zip_longest(*sides, fillvalue=["", ""])], [], "lrlr")

    def _read_cells(self) -> tuple[Rows, Rows, str]:
        """Return the header rows and the body rows, padded to one length, and the alignments."""
        column_count = max([1, *map(len, self)])
        header: Rows = []
        body: Rows = []
        for row in self:
            is_header = not body and getattr(row, "datatype", None) == "header"
            cells = [*map(_escape_unprintable, row), *[""] * (column_count - len(row))]
            (header if is_header else body).append(cells)
        return header, body, self.align.ljust(column_count, "r")[:column_count]

    @property
    def _titles(self) -> list[str]:
        return [_escape_unprintable(line) for line in str(self.title or "").splitlines()]

    def as_text(self, **_: Any) -> str:
        header, body, align = self._read_cells()
        lines = [title.center(WIDTH).rstrip() for title in self._titles]
        lines += ["=" * WIDTH] * bool(lines)
        if self._holds_facts and not header and len(align) == len(self.align):
            lines += _format_fact_lines(body)
        elif header or body:
            lines += _format_column_lines(header, body, align)
        return "\n".join(lines)

    def as_html(self, **_: Any) -> str:
        header, body, align = self._read_cells()
        sides = ["left" if side == "l" else "right" for side in align]
        styles = [f"text-align: {side}; padding: 0.15em 0.7em" for side in sides]

        def format_row(row: Sequence[str], tag: str) -> str:
            pairs = zip(styles, map(_escape_html, row), strict=True)
            return "".join(
                ["<tr>", *(f'<{tag} style="{s}">{c}</{tag}>' for s, c in pairs), "</tr>"]
            )

        table_style = "border-top: 1px solid; margin-bottom: 1em; min-width: 40em"
        lines = [f'<table class="simpletable" style="{table_style}">']
        if title := "<br>".join(map(_escape_html, self._titles)):
            lines.append(f"<caption><strong>{title}</strong></caption>")
        lines += [format_row(row, "th") for row in header] + [format_row(row, "td") for row in body]
        return "\n".join([*lines, "</table>"])

    def as_latex_tabular(self, center: bool = True, *, paginate: bool = False, **_: Any) -> str:
        """Needs ``\\usepackage{booktabs}``. With `paginate`, a long table is several tabulars."""
        header, body, align = self._read_cells()
        starts = range(_MAX_LATEX_ROWS, len(body), _MAX_LATEX_ROWS) if paginate else ()
        blocks = [rf"\textbf{{{title.translate(_LATEX_ESCAPES)}}}" for title in self._titles]
        for start, stop in pairwise([0, *starts, len(body)]):
            blocks.append(_format_tabular(header, body[start:stop], align))
        if center:
            blocks = [f"\\begin{{center}}\n{block}\n\\end{{center}}" for block in blocks]
        return "\n\n".join(blocks)

    def as_csv(self, **_: Any) -> str:
        header, body, _align = self._read_cells()
        return _format_csv([*([title] for title in self._titles), *header, *body])


class Summary(StatsmodelsSummary):
    """Tables, a closing line such as an equation, and numbered notes.

    As in statsmodels, the first table holds the title, and `tables` may be edited or extended.
    """

    def __init__(
        self, title: str, tables: Sequence[Table], closing: str = "", notes: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.tables: list[SimpleTable] = list(tables)
        self.title, self.closing = title, _escape_unprintable(closing)
        self.notes = [f"[{k}] {_escape_unprintable(note)}" for k, note in enumerate(notes, start=1)]

    @property
    def title(self) -> str:
        return self.tables[0].title

    @title.setter
    def title(self, title: str) -> None:
        self.tables[0].title = title

    @property
    def _paragraphs(self) -> list[str]:
        return [text for text in (self.closing, *self.notes, self.extra_txt) if text]

    def as_text(self) -> str:
        lines = [line for table in self.tables for line in (table.as_text(), "=" * WIDTH)]
        if self.tables and not self.title:
            lines.insert(0, "=" * WIDTH)
        if closing := self.closing:
            # An equation breaks between its terms, never inside one that fits on a line.
            if " = " in closing:
                closing = re.sub(r" (?![+-] )", _NONBREAKING_SPACE, closing)
            lines += [
                s.replace(_NONBREAKING_SPACE, " ") for s in _wrap_text(closing, WIDTH, "    ")
            ]
        if self.notes:
            lines += ["", "Notes:"]
            lines += [line for note in self.notes for line in _wrap_text(note, WIDTH, "    ")]
        return "\n".join([*lines, self.extra_txt] if self.extra_txt else lines)

    def as_html(self) -> str:
        text = [f'<p style="max-width: 46em">{_escape_html(p)}</p>' for p in self._paragraphs]
        return "\n".join([*(table.as_html() for table in self.tables), *text])

    def as_latex(self) -> str:
        """Needs ``\\usepackage{booktabs}``."""
        parts = [table.as_latex_tabular(paginate=True) for table in self.tables]
        for paragraph in self._paragraphs:
            # The box stops a line break inside an exponent such as 1e-05.
            escaped = re.sub(r"(?<=\de)-", r"\\mbox{-}", paragraph.translate(_LATEX_ESCAPES))
            parts.append(rf"\noindent {escaped}")
        return "\n\n".join([r"\begingroup\small\raggedright", *parts, "\\endgroup\n"])

    def as_csv(self) -> str:
        paragraphs = _format_csv([[paragraph] for paragraph in self._paragraphs])
        return "\n".join([*(table.as_csv() for table in self.tables), paragraphs])

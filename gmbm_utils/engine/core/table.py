"""Tables as text, in formats where any label stays plain text."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.files import write_text
from gmbm_utils.errors import short

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "±": r"$\pm$", "λ": r"$\lambda$", "α": r"$\alpha$", "β": r"$\beta$", "Δ": r"$\Delta$",
    "χ": r"$\chi$", "²": r"$^2$", "→": r"$\to$", "–": "--", "×": r"$\times$",
    "−": "$-$", "“": "``", "”": "''", "≥": r"$\geq$",
}  # fmt: skip
_CHARACTERS_AN_INCH = 17.5  # at 8 pt
_LINE_INCHES = 4.8  # the narrow text of LaTeX's article class
_COLUMN_INCHES = 3.5  # a wider table spans both columns of a paper that has two
_LONGEST_CELL = 600  # characters that are shown
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def markdown(text: str) -> str:
    # Brackets are harmless unless they form a link, and so is an underscore inside a word.
    marks = r"([\\`*|$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_]))"
    escaped = re.sub(marks, r"\\\1", " ".join(text.splitlines()))
    return html.escape(escaped, quote=False)


def spreadsheet(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. Numbers stay bare."""
    is_number = re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", text)
    return f"'{text}" if text.startswith(_FORMULA_START) and not is_number else text


def from_spreadsheet(text: str) -> str:
    """Undo `spreadsheet`."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_START) else text


def to_csv(frame: pd.DataFrame) -> str:
    safe = frame.map(lambda cell: spreadsheet(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=spreadsheet).to_csv(index=False, lineterminator="\n")


@dataclass(frozen=True)
class Table:
    """A captioned table of strings. It prints in a terminal, and displays in a notebook.

    Parameters
    ----------
    caption : str
        Its title.
    frame : DataFrame
        Its cells.
    notes : tuple of str
        What stands beneath it.
    bold : frozenset of (row, column)
        The cells to stress.
    rule_before : int, optional
        The row above which LaTeX draws a line.
    width : float, optional
        The inches within which its LaTeX fits. By default it may fill the page's width.
    label : str
        Its LaTeX label, after "tab:". The default is made from its file's name, or its caption.

    Examples
    --------
    >>> import pandas as pd
    >>> table = Table("Scores", pd.DataFrame({"Method": ["ERM"], "Accuracy": ["45.7"]}))
    >>> table.to_markdown().splitlines()[-1]
    '| ERM | 45.7 |'
    """

    caption: str
    frame: pd.DataFrame
    notes: tuple[str, ...] = ()
    bold: frozenset[tuple[int, int]] = frozenset()  # (row, column)
    rule_before: int | None = None  # the first row of a second block
    width: float | None = None
    label: str = ""

    def _lines(self, escape: Callable[[str], str] = str, embolden: str = "{}") -> list[list[str]]:
        lines = [self.frame.columns, *self.frame.to_numpy()]
        return [
            [
                (embolden if (i, j) in self.bold else "{}").format(
                    escape(short(cell, _LONGEST_CELL))
                )
                for j, cell in enumerate(line)
            ]
            for i, line in enumerate(lines, -1)
        ]

    def _numeric(self) -> list[bool]:
        """Which columns hold numbers, and so align to the right."""
        number = (
            r"[+-]?[\d.,]+(e[+-]\d+)?( ± \S+| \[.+\])?( \(\d+ seeds?\))?"
            r"|not run|undefined|unknown|–"
        )
        return [
            j > 0 and all(re.fullmatch(number, str(cell)) for cell in self.frame.iloc[:, j])
            for j in range(self.frame.shape[1])
        ]

    def to_markdown(self) -> str:
        """Write it as Markdown, with its caption and notes."""
        header, *rows = (f"| {' | '.join(line)} |" for line in self._lines(markdown, "**{}**"))
        rule = "".join("|---:" if numeric else "|---" for numeric in self._numeric()) + "|"
        parts = [f"**{markdown(self.caption)}**", "\n".join([header, rule, *rows])]
        return "\n\n".join([*parts, *map(markdown, self.notes)]) + "\n"

    def _natural_inches(self) -> float:
        columns = zip(*self._lines(), strict=True)
        return sum(max(map(len, column)) + 2 for column in columns) / _CHARACTERS_AN_INCH

    def _word_widths(self) -> list[float]:
        """Measure each column's longest word in characters, with room for wide letters."""
        columns = zip(*self._lines(), strict=True)
        return [1.2 * max(map(len, " ".join(column).split() or [""])) + 2 for column in columns]

    def narrowest(self) -> float:
        """Estimate the inches that its LaTeX needs when every cell wraps."""
        return min(self._natural_inches(), sum(self._word_widths()) / _CHARACTERS_AN_INCH)

    def _latex_columns(self) -> str:
        """Write LaTeX's column specification. If the table is too wide, its cells wrap."""
        columns = list(zip(*self._lines(), strict=True))
        width = self.width or _LINE_INCHES
        if self._natural_inches() <= width:
            return "".join("r" if numeric else "l" for numeric in self._numeric())
        words = self._word_widths()
        cells = [max(map(len, column[1:]), default=0) + 2 for column in columns]
        wanted = [max(cell - word, 0.5) for cell, word in zip(cells, words, strict=True)]
        spare = max(width * _CHARACTERS_AN_INCH - sum(words), 0)
        shares = [
            word + spare * more / sum(wanted) for word, more in zip(words, wanted, strict=True)
        ]
        return "".join(
            rf">{{\ragged{'left' if numeric else 'right'}\arraybackslash}}"
            rf"p{{\dimexpr {0.995 * share / sum(shares):.3f}\linewidth-2\tabcolsep}}"
            for share, numeric in zip(shares, self._numeric(), strict=True)
        )

    def to_latex(self) -> str:
        """Write it as a LaTeX table, for the packages array and booktabs. Your paper numbers it."""
        header, *rows = (" & ".join(line) + r" \\" for line in self._lines(latex, r"\textbf{{{}}}"))
        if self.rule_before is not None:
            rows.insert(self.rule_before, r"\midrule")
        caption = re.sub(r"^Table S?\d+\. ", "", self.caption)
        label = "-".join(re.findall(r"[a-z0-9]+", (self.label or caption).lower())[:6])
        spans = min(self._natural_inches(), self.width or _LINE_INCHES) > _COLUMN_INCHES
        environment = "table*" if spans else "table"
        # A narrow cell breaks before an interval, not inside it.
        rows = [re.sub(r"(\{\[\}[+-][\d.]+,) ", r"\1~", row) for row in rows]
        lines = [
            "% Needs the array and booktabs packages.",
            rf"\begin{{{environment}}}\centering",
            rf"\caption{{{latex(caption)}}}\label{{tab:{label}}}",
            r"\footnotesize\setlength{\tabcolsep}{3pt}",
            *([rf"\setlength{{\linewidth}}{{{self.width:g}in}}"] if self.width else []),
            rf"\begin{{tabular}}{{{self._latex_columns()}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"),
            *(rf"\par\smallskip\raggedright\scriptsize {latex(note)}" for note in self.notes),
            rf"\end{{{environment}}}",
        ]
        return "\n".join(lines) + "\n"

    def save(self, stem: str | Path) -> None:
        """Write .csv, .md and .tex. In the CSV, the notes fill a last column's first row."""
        stem = re.sub(r"\.(csv|md|tex)$", "", str(Path(stem).expanduser()))
        notes = pd.Series([" ".join(self.notes)], self.frame.index[:1])
        write_text(Path(f"{stem}.csv"), to_csv(self.frame.assign(Notes=notes)))
        write_text(Path(f"{stem}.md"), self.to_markdown())
        labelled = replace(self, label=self.label or Path(stem).name)
        write_text(Path(f"{stem}.tex"), labelled.to_latex())

    def __str__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        rows = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([self.caption, *rows, *self.notes])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        sides = ["right" if numeric else "left" for numeric in self._numeric()]

        def row(tag: str, line: list[str]) -> str:
            cells = zip(line, sides, strict=True)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:{s}">{x}</{tag}>' for x, s in cells)
                + "</tr>"
            )

        header, *lines = self._lines(html.escape, "<b>{}</b>")
        body = "".join(row("td", line) for line in lines)
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.caption)}</b></p>'
            f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )

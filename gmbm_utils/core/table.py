"""Tables as text, in formats where any label stays plain text."""

import html
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gmbm_utils.core.files import write_text

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "±": r"$\pm$", "λ": r"$\lambda$", "α": r"$\alpha$", "β": r"$\beta$", "Δ": r"$\Delta$",
    "χ": r"$\chi$", "²": r"$^2$", "→": r"$\to$", "–": "--", "×": r"$\times$",
}  # fmt: skip
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def markdown(text: str) -> str:
    # Brackets are harmless unless they form a link.
    escaped = re.sub(r"([\\`*_|$~]|(?<=\])\()", r"\\\1", " ".join(text.splitlines()))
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
    """A captioned table of strings. It prints in a terminal and displays in a notebook."""

    caption: str
    frame: pd.DataFrame
    notes: tuple[str, ...] = ()

    def _lines(self) -> list[list[str]]:
        return [list(map(str, row)) for row in [self.frame.columns, *self.frame.to_numpy()]]

    def to_markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(markdown, line))} |" for line in self._lines())
        table = "\n".join([header, "|---" * self.frame.shape[1] + "|", *rows])
        return (
            "\n\n".join([f"**{markdown(self.caption)}**", table, *map(markdown, self.notes)]) + "\n"
        )

    def to_latex(self) -> str:
        header, *rows = (" & ".join(map(latex, line)) + r" \\" for line in self._lines())
        lines = [
            "% Needs the booktabs and adjustbox packages.",
            r"\begin{table}\centering",
            rf"\caption{{{latex(' '.join([self.caption, *self.notes]))}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{'l' * self.frame.shape[1]}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
        ]
        return "\n".join(lines) + "\n"

    def save(self, stem: Path) -> None:
        """Write .csv, .md and .tex. In the CSV, the notes fill a last column's first row."""
        notes = pd.Series([" ".join(self.notes)], self.frame.index[:1])
        write_text(stem.with_suffix(".csv"), to_csv(self.frame.assign(Notes=notes)))
        write_text(stem.with_suffix(".md"), self.to_markdown())
        write_text(stem.with_suffix(".tex"), self.to_latex())

    def __str__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        rows = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([self.caption, *rows, *self.notes])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        table = self.frame.to_html(index=False, border=0)
        table = re.sub("<(td|th)>", r'<\1 style="text-align: left">', table)
        return f"<p><b>{html.escape(self.caption)}</b></p>{table}{notes}"

"""Escape text for Markdown, LaTeX and CSV. It must already be free of control characters."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from archlab.studies.reports.cells import CellValue

LATEX_ESCAPES = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    # `\\[` and `\\*` take arguments; `<<` and `,,` are ligatures.
    **{c: f"{{{c}}}" for c in "[]*<>,"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
}
# Only active syntax is escaped, since Markdown is also read as plain text.
MARKDOWN_SYNTAX = re.compile(
    r"""[\\`*\[\]|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is not emphasis
    | ^[-+](?!\d)                 # the start of a list
    | :(?=//) | (?<=www)\.        # autolinks""",
    re.VERBOSE,
)


def escape_markdown(value: object) -> str:
    text = re.sub(r"<(?![ \d])", "&lt;", str(value).replace("&", "&amp;")).replace(">", "&gt;")
    return re.sub(r"^(\d+)(?=[.)]( |$))", r"\1\\", MARKDOWN_SYNTAX.sub(r"\\\g<0>", text))


def escape_latex(value: object) -> str:
    """Escape `value`. Characters that pdflatex has no glyph for become Unicode code points."""

    def escape_character(c: str) -> str:
        has_glyph = c < "\u017f" and c not in "ĦħĸĿŀŉŦŧ"
        return LATEX_ESCAPES.get(c, c if has_glyph else f"(U+{ord(c):04X})")

    text = re.sub(r"-(?=-)", "-\0", str(value))  # prevent the dash ligature
    return "".join(map(escape_character, text)).replace("\0", "{}")


def format_csv(columns: Sequence[str], rows: Iterable[Sequence[CellValue]]) -> str:
    """Return CSV text, with an apostrophe before each string that could run as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [re.sub(r"^(?=[=+\-@])", "'", v) if isinstance(v, str) else v for v in row]
        for row in [columns, *rows]
    )
    return buffer.getvalue()

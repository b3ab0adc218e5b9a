"""`python tests/write_report.py` writes docs/report.md and the README's findings again.

Their sentences are ours, about the committed results, so no command of the package does this.
Read them against the new figures afterwards.
"""

import re
from pathlib import Path

from gmbm_utils.study.report.findings import report, summary
from gmbm_utils.study.results import Results

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    results = Results(ROOT / "figures/full")
    (ROOT / "docs/report.md").write_text(report(results), "utf-8")
    readme = ROOT / "README.md"
    findings = f"<!-- summary -->\n\n{summary(results)}\n<!-- end -->"
    text = re.sub(
        "(?s)<!-- summary -->.*<!-- end -->", lambda _: findings, readme.read_text("utf-8")
    )
    readme.write_text(text, "utf-8")

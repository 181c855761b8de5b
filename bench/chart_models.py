"""Draws the README's chart from the table of whole models in docs/performance.md."""

import re
from pathlib import Path

from hotloop.bench import reports

DOCS = Path(__file__).parent.parent / "docs"
TITLE = "Whole models on two Zen 3 cores, against the fastest of OpenVINO, ONNX Runtime, Inductor and PyTorch"

if __name__ == "__main__":
    section = (DOCS / "performance.md").read_text().partition("### Whole models")[2].partition("\n#")[0]
    found = re.findall(r"^\| ([^|]+) \|.* \| ([\d.]+)x \|$", section, re.MULTILINE)
    rows = [{"operation": "", "case": name, "peer": "any", "ratio": float(ratio)} for name, ratio in found]
    reports.chart(rows, TITLE, DOCS / "models.svg")

"""Draws a report of `python -m benchmarks --json`: `python -m benchmarks.chart REPORT.json CHART.svg`."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Rows = list[dict[str, Any]]
WIN, LOSS = "#1f77b4", "#d62728"


def attention_speedups(rows: Rows) -> dict[str, float]:
    speedups = {}
    for row in rows:
        peers = [time for name, time in row["us"].items() if name.endswith("_paged")]
        if peers:
            speedups[f"{row['suite']} {row['case']}"] = min(peers) / row["us"]["ours"]
    return speedups


def gemm_speedups(rows: Rows, peer: str) -> dict[str, float]:
    by_tokens = defaultdict(list)
    for row in rows:
        if row["suite"] == "gemm" and peer in row["us"]:
            by_tokens[f"M = {row['case'].partition('x')[0]}"].append(row["us"][peer] / row["us"]["ours"])
    return {label: statistics.geometric_mean(ratios) for label, ratios in by_tokens.items()}


def draw(report: dict[str, Any], path: Path) -> None:
    panels = {
        "Attention: fastest paged peer": attention_speedups(report["rows"]),
        "GEMM: cuBLASLt row-wise": gemm_speedups(report["rows"], "cublaslt_rowwise"),
        "GEMM: cuBLASLt per-tensor": gemm_speedups(report["rows"], "cublaslt_tensor"),
    }
    panels = {title: speedups for title, speedups in panels.items() if speedups}
    if not panels:
        raise ValueError("it has no attention or GEMM case with a peer")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    size = (2.4 + 3 * len(panels), 3.6)
    figure, axes = plt.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")
    for panel, (title, speedups) in zip(axes[0], panels.items(), strict=True):
        bars = panel.barh(list(speedups), speedups.values(), color=[WIN if x >= 1 else LOSS for x in speedups.values()])
        panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlim=(0, 1.2 * max(speedups.values())))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Their time over ours, on an {report['device']}", parse_math=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        draw(json.loads(arguments.report.read_bytes()), arguments.chart)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot draw {arguments.report}: {error!r}")


if __name__ == "__main__":
    main()

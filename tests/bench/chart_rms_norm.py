"""Draws bandwidth against n, for bf16, from what bench_rms_norm.py --json wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

STYLES = {
    "ovd": ("#0b5fa5", "o"),
    "torch.compile": ("#d9822b", "s"),
    "Liger": ("#3a9a5c", "^"),
    "aten": ("#777777", "x"),
}
LARGE_BYTES = 1 << 26


def rows_to_draw(results, name):
    """For each width, the first shape that has many rows and outgrows L2."""
    rows = {}
    for row in results:
        large = row["m"] > 1 and row["bytes"] >= LARGE_BYTES
        if row["pass"] == name and row["dtype"] == "bf16" and large:
            rows.setdefault(row["n"], row)
    return [rows[n] for n in sorted(rows)]


def draw(axes, rows, rate):
    axes.axhline(rate / 1e3, color="black", linestyle=":", linewidth=1, label="a copy")
    for who, (colour, marker) in STYLES.items():
        times = [row["us"].get(who) for row in rows]
        rates = [
            row["bytes"] / us / 1e3 if isinstance(us, float) else float("nan")
            for row, us in zip(rows, times, strict=True)
        ]
        axes.plot(rates, color=colour, marker=marker, markersize=4, label=who)
    axes.set_xticks(range(len(rows)), [row["n"] for row in rows], rotation=60)
    axes.set_xlabel("n")
    axes.set_ylim(0, rate / 1e3 * 1.08)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    run = json.loads(args.json.read_text())

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ovd"})
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
    for axes, name in zip(panels, ("forward", "backward"), strict=True):
        draw(axes, rows_to_draw(run["results"], name), run["rate"])
        axes.set_title(name)
    panels[0].set_ylabel("GB/s")
    panels[0].legend(frameon=False, loc="lower center", ncols=2)
    figure.suptitle(f"RMSNorm in bf16 on an {run['card']}")
    figure.savefig(args.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()

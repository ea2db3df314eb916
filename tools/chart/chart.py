"""Draws the README's chart from the JSON of tools/peers/gpu."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_CHART = Path(__file__).parents[2] / "docs/decode.svg"
_FORMATS = ("bf16", "fp8", "turboquant_k8v4", "turboquant_4bit_nc", "turboquant_3bit_nc", "turbo3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    rows = json.loads(parser.parse_args().json.read_text())["rows"]
    timed = [row for row in rows if row["size"] == "32x8k" and row["speedup"]]
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes = figure.subplots()
    for y, name in enumerate(_FORMATS):
        peers = [row for row in timed if row["format"] == name]
        if not peers:
            parser.error(f"the file has no time for a peer and kvfold on {name} at 32x8k")
        fastest = min(peers, key=lambda row: row["peer_us"])
        ours, peer = fastest["kvfold_us"], fastest["peer_us"]
        peer_name = fastest["peer"].partition(" (")[0]
        bars = axes.barh([y - 0.2, y + 0.2], [peer, ours], 0.38, color=["#b8b8b8", "#1a6fc4"])
        axes.bar_label(bars, [f"{peer_name} {peer:.0f}", f"kvfold {ours:.0f}"], padding=3, size=9)
    axes.set_yticks(range(len(_FORMATS)), _FORMATS)
    axes.set_xlabel("Microseconds to decode one layer of 32 sequences of 8k tokens, on an H100")
    axes.invert_yaxis()
    axes.margins(x=0.14, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvfold"}):
        figure.savefig(_CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

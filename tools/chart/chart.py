"""Draws the README's chart from the decode table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[2] / "docs"
_ROW = re.compile(r"^\| `?([\w/]+)`? \|.* ([\d.]+) / \*\*([\d.]+)\*\* / ([\d.]+) \|$", re.MULTILINE)
_PEERS = {
    "bf16": "cuDNN",
    "turboquant_k8v4": "vLLM",
    "turboquant_4bit_nc": "vLLM",
    "turboquant_3bit_nc": "vLLM",
    "turbo3": "llama.cpp fork",
}


def main() -> None:
    table = (_DOCS / "performance.md").read_text().partition("| Decode |")[2].partition("\n\n")[0]
    times = {name: (float(ours), float(peer)) for name, _, ours, peer in _ROW.findall(table)}
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.subplots()
    for row, (name, peer_name) in enumerate(_PEERS.items()):
        ours, peer = times[name]
        bars = axes.barh([row - 0.2, row + 0.2], [peer, ours], 0.38, color=["#b8b8b8", "#1a6fc4"])
        axes.bar_label(bars, [f"{peer_name} {peer:.0f}", f"kvfold {ours:.0f}"], padding=3, size=9)
    axes.set_yticks(range(len(_PEERS)), list(_PEERS))
    axes.set_xlabel("Microseconds to decode one layer of 32 sequences of 8k tokens, on an H100")
    axes.invert_yaxis()
    axes.margins(x=0.14, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvfold"}):
        figure.savefig(_DOCS / "decode.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

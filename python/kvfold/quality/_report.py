"""Results as a table with a recommendation, as JSON, and as a plot."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from matplotlib.figure import Figure

from kvfold.quality._measure import Result

MAX_PERPLEXITY_CHANGE = 0.01
MAX_KL_DIVERGENCE = 0.005


@dataclass(frozen=True)
class Report:
    model: str
    text: str
    dtype: str
    context: int
    scored: int
    results: list[Result]
    """The uncompressed cache comes first."""

    def recommended(self) -> Result | None:
        good = [
            result
            for result in self.results
            if result.recipe == "kvfold"
            and result.perplexity_change <= MAX_PERPLEXITY_CHANGE
            and result.kl_divergence <= MAX_KL_DIVERGENCE
        ]
        return min(good, key=lambda result: result.bytes_per_token, default=None)

    def title(self) -> str:
        return f"{self.model} in {self.dtype}: the last {self.scored} of {self.context} tokens"

    def table(self) -> str:
        rows = [
            ("format", "recipe", "bytes/token", "smaller", "perplexity", "change", "KL", "top-1")
        ]
        rows += [
            (
                result.format + ("*" if result.widened_layers else ""),
                result.recipe,
                f"{result.bytes_per_token:.0f}",
                f"{self._times_smaller(result):.2f}x",
                f"{result.perplexity:.3f}",
                f"{result.perplexity_change:+.2%} +- {result.perplexity_change_error:.2%}",
                f"{result.kl_divergence:.5f}",
                f"{result.top1_agreement:.1%}",
            )
            for result in self.results
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        columns = [f"{{:{'<' if i < 2 else '>'}{width}}}" for i, width in enumerate(widths)]
        lines = [self.title(), "", *("  ".join(columns).format(*row) for row in rows)]
        if any(result.widened_layers for result in self.results):
            lines.append("* Some layers needed wider keys, which the size counts.")
        return "\n".join([*lines, "", self._advice()])

    def _times_smaller(self, result: Result) -> float:
        return self.results[0].bytes_per_token / result.bytes_per_token

    def _advice(self) -> str:
        rule = f"perplexity within {MAX_PERPLEXITY_CHANGE:.0%} and KL within {MAX_KL_DIVERGENCE}"
        if (best := self.recommended()) is None:
            return f"None of these formats keeps {rule}. Try --formats q8_0 f16/q8_0."
        return (
            f'Recommended: KvfoldCache(model.config, format="{best.format}"), '
            f"{self._times_smaller(best):.1f}x smaller than bf16.\nIt is the smallest with {rule}."
        )

    def write_json(self, path: Path) -> None:
        best = self.recommended()
        content = {**asdict(self), "recommended": best and best.format}
        path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")

    def write_plot(self, path: Path) -> None:
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        for recipe, marker in (("kvfold", "o"), ("upstream", "s")):
            results = [result for result in self.results if result.recipe == recipe]
            points = [(self._times_smaller(r), max(r.kl_divergence, 1e-7)) for r in results]
            axes.scatter(*zip(*points, strict=True), marker=marker, label=recipe)
            for result, point in zip(results, points, strict=True):
                name = result.format.removeprefix("turboquant_")
                axes.annotate(name, point, xytext=(5, 3), textcoords="offset points", fontsize=8)
        axes.axhline(MAX_KL_DIVERGENCE, color="grey", linestyle=":", label="recommended below")
        axes.set(xlabel="Times smaller than bf16", ylabel="KL divergence", yscale="log")
        axes.margins(x=0.1)
        axes.set_title(self.title(), parse_math=False, fontsize=10)
        axes.legend()
        figure.savefig(path)

"""The report's pictures, each drawn from one gate's evidence. A gate that has none to draw gets none."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import matplotlib.ticker
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interlock.daemon.terminal import inert

Gate = dict[str, Any]

MOST_PANELS = 6
MOST_ROWS = 24
BLUE, RED, GREEN, GREY = "#1558a8", "#b3261e", "#17683a", "#8a94a1"

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    "text.parse_math": False,  # names are text, whatever dollar signs they hold
    "svg.fonttype": "none",
    "svg.hashsalt": "interlock",
}


@dataclass(frozen=True)
class Picture:
    caption: str
    uri: str


def pictures_of(gate: Gate) -> list[Picture]:
    with matplotlib.rc_context(_STYLE):
        return [_picture(figure) for figure in _DRAWINGS.get(gate["name"], lambda _: iter(()))(gate)]


def _picture(figure: Figure) -> Picture:
    legend = {
        label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(6, len(legend)))
    figure.savefig(image := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Picture(figure.get_suptitle(), "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _panels(title: str, items: Sequence[Any], height: float = 2.6) -> tuple[Figure, list[tuple[Axes, Any]]]:
    shown = items[:MOST_PANELS]
    columns = min(3, len(shown))
    rows = -(-len(shown) // columns)
    figure = Figure((min(9.6, 3.6 + 2.6 * columns), 0.7 + height * rows), layout="constrained")
    figure.suptitle(
        title + (f" ({len(shown)} of {len(items)}, failures first)" if len(shown) < len(items) else ""), weight="bold"
    )
    return figure, [(figure.add_subplot(rows, columns, index + 1), item) for index, item in enumerate(shown)]


def _rows(title: str, labels: Sequence[str]) -> tuple[Figure, Axes]:
    """One row per label, from the top."""
    title += f" ({MOST_ROWS} of {len(labels)}, failures first)" if len(labels) > MOST_ROWS else ""
    labels = labels[:MOST_ROWS]
    figure, ((axes, _),) = _panels(title, [None], 0.7 + 0.32 * len(labels))
    figure.set_figwidth(8)
    axes.set_yticks(range(len(labels)), map(_label, labels))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def _label(text: str) -> str:
    return inert(text if len(text) <= 44 else text[:41] + "...")


def _column(points: Sequence[dict[str, Any]], key: str) -> Any:
    return np.array([point.get(key) for point in points], dtype=float)


def _failed_first(gate: Gate, parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A picture has room for a few outputs or variables, and must not leave out the one that failed."""
    failed = {check["subject"] for check in gate["checks"] if not check["passed"]}
    return sorted(parts, key=lambda part: part["name"] not in failed)


def _accuracy(gate: Gate) -> Iterator[Figure]:
    if outputs := _failed_first(gate, gate["evidence"].get("outputs", ())):
        figure, panels = _panels("Error on the holdout, with its confidence bounds", outputs, 1.7)
        for axes, output in panels:
            models = {"candidate": output, **output["baselines"]}
            value, low, high = (_column(list(models.values()), key) for key in ("value", "low", "high"))
            colours = [BLUE] + [GREY] * (len(models) - 1)
            axes.hlines(list(models), low, high, colours, linewidth=3)
            axes.scatter(value, list(models), c=colours, s=45, zorder=3)
            axes.axvline(output["limit"], color=RED, label="limit")
            axes.set(title=_label(output["name"]), xlabel=_label(f"{gate['evidence']['metric']} {output['unit']}"))
            axes.set(xlim=(0, None), ylim=(len(models) - 0.4, -0.6))
            axes.locator_params("x", nbins=4)
        yield figure


def _calibration(gate: Gate) -> Iterator[Figure]:
    if outputs := _failed_first(gate, gate["evidence"].get("outputs", ())):
        figure, panels = _panels("Reliability: what the model promised, and what happened", outputs)
        tolerance = gate["evidence"]["tolerance"]
        for axes, output in panels:
            nominal, value, low, high = (_column(output["curve"], key) for key in ("nominal", "value", "low", "high"))
            top = nominal + tolerance + np.nan_to_num(_column(output["curve"], "allowance"))
            axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=0.8)
            axes.fill_between(nominal, nominal - tolerance, top, color=GREEN, alpha=0.13, linewidth=0, label="allowed")
            for curve in output.get("sigma_bins", ()):
                axes.plot(
                    _column(curve, "nominal"), _column(curve, "value"), color=GREY, linewidth=0.8, label="a sigma bin"
                )
            axes.vlines(nominal, low, high, BLUE)
            axes.plot(nominal, value, "o-", color=BLUE, markersize=4, label="all rows")
            axes.set(title=_label(output["name"]), xlabel="promised", ylabel="observed", xlim=(0, 1), ylim=(0, 1.02))
        yield figure


def _envelope(gate: Gate) -> Iterator[Figure]:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for end in gate["evidence"].get("bounds", ()):
        groups.setdefault((end["subject"], end["quantity"]), []).append(end)
    if groups:
        unproved_first = sorted(groups.values(), key=lambda ends: all(end["outcome"] == "proved" for end in ends))
        figure, panels = _panels("Reachable range against the limits", unproved_first, 1.2)
        for axes, ends in panels:
            _reach(axes, ends)
        yield figure


def _reach(axes: Axes, ends: list[dict[str, Any]]) -> None:
    """A side without a limit runs to the edge of the panel."""
    limits, worst = _column(ends, "limit"), _column(ends, "worst")
    known = np.concatenate([limits, worst[np.isfinite(worst)]])
    margin = 0.15 * (np.ptp(known) or max(abs(known[0]), 1.0))
    edges = {"low": known.min() - margin, "high": known.max() + margin}
    allowed, proved = (list((edges | {end["side"]: end[key] for end in ends}).values()) for key in ("limit", "bound"))
    axes.axvspan(*allowed, color=GREEN, alpha=0.13, linewidth=0, label="allowed")
    axes.vlines(limits, -1, 1, RED, label="limit")
    if None not in proved:
        axes.plot(proved, [0, 0], color=BLUE, linewidth=7, alpha=0.35, solid_capstyle="butt", label="proved bound")
    for end, value in zip(ends, worst, strict=True):
        breached = end["outcome"] == "breached"
        marker, colour, label = ("X", RED, "counterexample") if breached else ("o", BLUE, "worst found")
        axes.plot(value, 0, marker, color=colour, markersize=8, label=label)
    axes.set(title=_label(ends[0]["subject"]), xlabel=_label(f"{ends[0]['quantity']} {ends[0]['unit']}"))
    axes.set(xlim=tuple(edges.values()), ylim=(-1, 1), yticks=[])
    axes.locator_params("x", nbins=5)
    axes.spines["left"].set_visible(False)


def _against_limits(title: str, scale: str) -> Callable[[Gate], Iterator[Figure]]:
    def draw(gate: Gate) -> Iterator[Figure]:
        if checks := [check for check in gate["checks"] if check["limit"] and check["observed"] is not None]:
            checks.sort(key=lambda check: check["passed"])
            labels = [f"{check['code'].partition('.')[2]}: {check['subject']}".removesuffix(": ") for check in checks]
            figure, axes = _rows(title, labels)
            observed, limit = (_column(checks[:MOST_ROWS], key) for key in ("observed", "limit"))
            floor = limit.min() / 1e4
            colours = [BLUE if check["passed"] else RED for check in checks[:MOST_ROWS]]
            axes.scatter(
                np.log10(np.maximum(observed, floor)), range(len(limit)), c=colours, zorder=3, label="observed"
            )
            axes.scatter(np.log10(limit), range(len(limit)), marker="|", s=330, color=RED, label="limit")
            axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True))
            axes.xaxis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
            axes.set_xlabel(f"{scale}; anything under {floor:.0g} is drawn there")
            axes.grid(axis="y", alpha=0.3)
            yield figure

    return draw


def _abstention(gate: Gate) -> Iterator[Figure]:
    if faces := gate["evidence"].get("faces"):
        figure, ((axes, _),) = _panels("Abstention against distance past each face of the regime", [None])
        weakest = min(faces, key=lambda face: np.mean(face["rates"]))
        for face in faces[:200]:
            axes.plot(face["distances"], face["rates"], color=GREY, linewidth=0.8, label="each face")
        label = _label(f"weakest: {weakest['name']}, {weakest['side']}")
        axes.plot(weakest["distances"], weakest["rates"], "o-", color=BLUE, markersize=4, label=label)
        if inside := gate["evidence"].get("inside"):
            axes.plot(0, inside["value"], "s", color=GREEN, label="inside the regime")
        axes.set(xlabel="distance, in widths of the regime", ylabel="share abstained", ylim=(-0.04, 1.04))
        yield figure


def _generalisation(gate: Gate) -> Iterator[Figure]:
    if variables := _failed_first(gate, gate["evidence"].get("variables", ())):
        outputs = gate["evidence"]["outputs"]
        limits = _column(outputs, "limit")
        figure, panels = _panels("Error by band of each variable, of the output that is nearest its limit", variables)
        for axes, variable in panels:
            if variable["trained"]:
                axes.axvspan(*variable["trained"], color=GREEN, alpha=0.13, label="trained range")
            bounds = np.array([band["bound"] for band in variable["bands"] if band.get("error")], dtype=float)
            with np.errstate(all="ignore"):
                worst = int((bounds / limits).max(axis=0).argmax()) if len(bounds) else 0
            for key, colour, label in (("bands", BLUE, "in the regime"), ("outside_regime", GREY, "outside it")):
                if bands := [band for band in variable[key] if band.get("error")]:
                    errors = np.array([band["error"][worst] for band in bands], dtype=float)
                    axes.hlines(errors, _column(bands, "low"), _column(bands, "high"), colour, linewidth=3, label=label)
            axes.axhline(limits[worst], color=RED, label="limit")
            axes.set(title=_label(outputs[worst]["name"]), xlabel=_label(variable["name"]))
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
            axes.locator_params("x", nbins=5)
        yield figure


def _rollout(gate: Gate) -> Iterator[Figure]:
    if actors := gate["evidence"].get("actors"):
        figure, ((axes, _),) = _panels("The step of the first failure in each episode", [None])
        never = gate["evidence"]["horizon"] + 1
        for (role, actor), marker in zip(actors.items(), "o" + "x+1234" * len(actors), strict=False):
            label = _label(f"{role}: {actor['successes']} succeed")
            axes.plot(actor["episodes"]["first_failure"], marker, markersize=5, label=label)
        axes.axhline(never, color=GREEN, linewidth=0.8, zorder=1, label="lasted to the end")
        axes.set(xlabel="episode", ylabel="step", ylim=(0, 1.06 * never))
        yield figure


def _over_time(gate: Gate) -> Iterator[Figure]:
    if not (history := [point for point in gate["evidence"].get("history", ()) if point["samples"]]):
        return
    errors = _failed_first(gate, [{"name": name} for name in history[-1]["error"] or ()])
    names = [each["name"] for each in errors[:2]]
    figure, panels = _panels("Live traffic, as it came in", [*names, None], 2.2)
    samples = _column(history, "samples")
    for axes, name in panels:
        if name is None:
            axes.plot(samples, _column(history, "eligible_rate"), ".-", color=GREEN)
            axes.set(title="share of steps that the model may take", ylim=(0, 1.04))
        else:
            for key, colour, label in (("error", BLUE, "this model"), ("baseline_error", GREY, "what acted")):
                axes.plot(
                    samples, _column([point[key] or {} for point in history], name), ".-", color=colour, label=label
                )
            axes.set(title=_label(f"error of {name}"), ylim=(0, None))
        axes.set(xlabel="samples", xlim=(0, None))
    yield figure


_DRAWINGS: dict[str, Callable[[Gate], Iterator[Figure]]] = {
    "accuracy": _accuracy,
    "calibration": _calibration,
    "envelope": _envelope,
    "parity": _against_limits("Differences between the edge file and its reference", "share of the output's magnitude"),
    "abstention": _abstention,
    "reproducibility": _against_limits("Differences from the rebuilt models", "share of the output's deviation"),
    "latency": _against_limits("Time for one row", "seconds"),
    "generalisation": _generalisation,
    "rollout": _rollout,
    **dict.fromkeys(("shadow", "canary", "watch"), _over_time),
}

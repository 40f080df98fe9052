"""Builds dashboards/interlock.json with Grafana's Foundation SDK: python configs/grafana/build_dashboard.py"""

import json
import re
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

TARGET = Path(__file__).with_name("dashboards") / "interlock.json"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
_SCOPES = {"SITE": 'job=~"$job", instance=~"$instance"', "SLOT": 'job=~"$job", instance=~"$instance", slot=~"$slot"'}

Query = tuple[str, str]  # PromQL, in which SITE and SLOT stand for the variables' matchers, and a legend
Steps = tuple[tuple[float | None, str], ...]

TROUBLE: Steps = ((None, "green"), (1, "red"))
TO_DO: Steps = ((None, "green"), (1, "orange"))
PLAIN: Steps = ((None, "blue"),)


def scoped(expression: str) -> str:
    return re.sub("|".join(_SCOPES), lambda match: _SCOPES[match[0]], expression)


def panel(kind: Any, title: str, text: str, unit: str, span: int, queries: tuple[Query, ...], steps: Steps) -> Any:
    thresholds = [model.Threshold(value=value, color=colour) for value, colour in steps]
    made = kind.Panel().title(title).description(text).unit(unit).span(span).datasource(SOURCE)
    made.thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds))
    for name, (expression, legend) in zip("ABCD", queries, strict=False):
        query = prometheus.Dataquery().ref_id(name).expr(scoped(expression)).legend_format(legend).datasource(SOURCE)
        made.with_target(query.range() if kind is timeseries else query.instant())
    if kind is not timeseries:
        made.reduce_options(common.ReduceDataOptions().calcs(["last"]).values(False))
        made.orientation(options.VizOrientation.HORIZONTAL)
    return made


def figure(title: str, text: str, unit: str, span: int, *queries: Query, steps: Steps = PLAIN) -> Any:
    made = panel(stat, title, text, unit, span, queries, steps).height(6).graph_mode(options.BigValueGraphMode.NONE)
    return made.text_mode(options.BigValueTextMode.VALUE_AND_NAME).color_mode(options.BigValueColorMode.VALUE)


def bars(title: str, text: str, unit: str, span: int, *queries: Query, steps: Steps = PLAIN) -> Any:
    return panel(bargauge, title, text, unit, span, queries, steps).display_mode(options.BarGaugeDisplayMode.BASIC)


def chart(title: str, text: str, unit: str, span: int, *queries: Query) -> Any:
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    made = panel(timeseries, title, text, unit, span, queries, PLAIN).min(0).fill_opacity(10)
    return made.legend(legend.placement(options.LegendPlacement.BOTTOM))


def nonzero(expression: str) -> str:
    """Leaves out the many series that rest at zero, and draws one zero when all do."""
    return f"{expression} > 0 or on () 0 * max(interlock_build_info{{SITE}})"


# fmt: off
def rows() -> dict[str, list[Any]]:
    seat = 'interlock_seat_info{SLOT, seat="incumbent"}'
    rate = "[$__rate_interval]"
    return {
        "Now": [
            figure("What is live", "The promoted model of each slot.", "none", 8,
                   (f'label_replace({seat}, "name", "no model", "name", "")', "{{slot}}: {{name}} {{id}}"),
                   steps=((None, "orange"), (1, "green")))
            .text_mode(options.BigValueTextMode.NAME).color_mode(options.BigValueColorMode.BACKGROUND),
            figure("What waits for me", "Models to approve or reject, and slots to resume.", "none", 8,
                   ("sum(interlock_awaiting_approval{SLOT})", "models to approve"),
                   ("sum(interlock_slot_frozen{SLOT})", "slots to resume"), steps=TO_DO),
            figure("What is wrong", "`interlock status` gives the detail, and the runbook what to do.", "none", 8,
                   ("sum(1 - up{SITE})", "daemons down"),
                   ('sum(interlock_alerts{SLOT} or interlock_alerts{SITE, slot=""})', "daemon's alerts"),
                   ('sum(interlock_controllers{SLOT, release!="current"})', "controllers out of step"),
                   ('count(ALERTS{SITE, alertname=~"Interlock.*", alertstate="firing", severity!="info"}) or vector(0)',
                    "rules firing"), steps=TROUBLE),
        ],
        "Candidates": [
            bars("Models by state", "Every candidate that the selected slots have received.", "none", 6,
                 ("sum by (state) (interlock_candidates{SLOT})", "{{state}}")),
            chart("Queue", "Candidates that wait for a verdict, or are at the gates.", "none", 6,
                  ("interlock_queue_depth{SLOT}", "{{slot}}")),
            chart("Longest wait", "Age of the oldest candidate in the queue.", "s", 6,
                  ("interlock_queue_oldest_age_seconds{SLOT}", "{{slot}}")),
            bars("Holdout looks left", "Share of the budget. At zero, candidates wait for a fresh holdout.",
                 "percentunit", 6, ("interlock_holdout_looks_left{SLOT} / interlock_holdout_looks_budget{SLOT}",
                                    "{{slot}}"), steps=((None, "red"), (0.21, "green"))).min(0).max(1),
        ],
        "Gates": [
            bars("Distance from each limit", "The 12 closest checks of the last verdict, as a share of the limit. "
                 "Below zero, the check did not pass.", "percentunit", 12,
                 ("sort(bottomk(12, interlock_check_margin_ratio{SLOT} > -Inf))", "{{slot}} {{check}}"),
                 steps=((None, "red"), (0, "orange"), (0.1, "green"))).min(-1).max(1),
            bars("Refusals by gate", "Verdicts in the time range that failed each gate.", "none", 6,
                 ('sum by (gate) (increase(interlock_gate_results_total{SLOT, status="fail"}[$__range]))', "{{gate}}"))
            .decimals(0),
            bars("Time per gate", "Mean time on one candidate, since the daemon started.", "s", 6,
                 ("sum by (gate) (interlock_gate_duration_seconds_sum{SLOT}) / "
                  "clamp_min(sum by (gate) (interlock_gate_duration_seconds_count{SLOT}), 1)", "{{gate}}")),
        ],
        "Shadow, canary and watch": [
            chart("Progress", "Share of the needed traffic that each trial has seen.", "percentunit", 6,
                  ('interlock_trial_progress_ratio{SLOT, trial!="watch"}', "{{slot}} {{trial}}")).max(1),
            chart("Eligible steps", "Share of samples on which the model may act.", "percentunit", 6,
                  ("interlock_trial_eligible_ratio{SLOT}", "{{slot}} {{trial}}")).max(1),
            chart("Rejections per rule", "Samples of the running shadow that each rule refused.", "none", 6,
                  (nonzero('interlock_trial_rejections{SLOT, trial="shadow"}'), "{{slot}} {{reason}}")),
            chart("Drift", "Distance of live inputs from the training table, on the furthest input.", "none", 6,
                  ("interlock_trial_drift{SLOT}", "{{slot}} {{trial}}")),
        ],
        "Fleet": [
            chart("Controllers by release", "Current ones run just what the last release gives them.", "none", 8,
                  ("sum by (release) (interlock_controllers{SLOT})", "{{release}}")),
            chart("Who commands", "Control steps a second, by model and fallback, and those not sent here.", "ops", 8,
                  (f"sum by (source) (rate(interlock_controller_steps_total{{SLOT}}{rate}))", "{{source}}"),
                  (f"sum(rate(interlock_controller_dropped_steps_total{{SLOT}}{rate}))", "not sent")),
            chart("Why the fallback acts", "Steps a second that each rule refused, on the machines.", "ops", 8,
                  (nonzero(f"sum by (reason) (rate(interlock_controller_rejections_total{{SLOT}}{rate}))"),
                   "{{reason}}")),
        ],
        "Daemon": [
            figure("Metadata expires in", "A release is signed daily for seven days.", "s", 4,
                   ("min by (role) (interlock_metadata_expiry_timestamp_seconds{SLOT}) - time()", "{{role}}"),
                   steps=((None, "red"), (4 * 86400, "green"))),
            figure("Last good scan", "Time since the inbox was read to the end.", "s", 4,
                   ("time() - interlock_inbox_last_scan_timestamp_seconds{SITE}", "{{instance}}"),
                   steps=((None, "green"), (900, "red"))),
            figure("Free disk", "Room for the state folder and the inbox.", "bytes", 4,
                   ("interlock_disk_free_bytes{SITE}", "{{folder}}"), steps=((None, "red"), (2 * 2**30, "green"))),
            figure("Webhook backlog", "Transitions that the receiver has not yet accepted.", "none", 4,
                   ("interlock_webhook_backlog{SITE}", "{{instance}}"), steps=TO_DO),
            chart("Memory", "The daemon's own process, without its workers.", "bytes", 4,
                  ("interlock_process_resident_memory_bytes{SITE}", "{{instance}}")).height(6),
            chart("Processor", "Share of one core that the daemon's own process uses.", "percentunit", 4,
                  (f"rate(interlock_process_cpu_seconds_total{{SITE}}{rate})", "{{instance}}")).height(6),
        ],
    }
# fmt: on


def variable(name: str, selector: str) -> Any:
    made = dashboard.QueryVariable(name).id(name).label(name.title()).datasource(SOURCE)
    made.query(f"label_values({scoped(selector)}, {name})").refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    everything = model.VariableOption(selected=True, text="All", value="$__all")
    return made.multi(True).include_all(True).current(everything).sort(model.VariableSort.ALPHABETICAL_ASC)


def build() -> str:
    board = dashboard.Dashboard("Interlock").uid("interlock").tags(["interlock"]).refresh("30s").time("now-6h", "now")
    board.description("What is live, what waits for an operator, and what is wrong.").readonly()
    board.tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    board.with_variable(variable("job", "interlock_build_info"))
    board.with_variable(variable("instance", 'up{job=~"$job"}'))
    board.with_variable(variable("slot", "interlock_candidates{SITE}"))
    number = 0
    for title, panels in rows().items():
        board.with_row(dashboard.Row(title).id(number := number + 1))
        for each in panels:
            board.with_panel(each.id(number := number + 1))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build(), encoding="utf-8")

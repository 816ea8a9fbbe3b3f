"""The options of `run` and `watch` for alerts and metrics while the job runs."""

from __future__ import annotations

import argparse

from memwhy.cli.arguments import delay

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from memwhy.alerts.starter import Alerts

HOLD_S = 300  # the default of --hold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--on-problem",
        metavar="CMD",
        help="a shell command to run for each problem that lasts, and when a limit is near",
    )
    add("--on-resolved", metavar="CMD", help="a shell command to run when such a problem has gone")
    add("--hold", metavar="TIME", type=delay, help="how long a problem must last (default: 5m)")
    add("--metrics", metavar="FILE|HOST:PORT", help="keep Prometheus metrics of the verdict there")


def alerts_for(arguments: argparse.Namespace) -> Alerts | None:
    """Return the alerts that the options ask for, or None if they ask for none."""
    targets = arguments.on_problem, arguments.on_resolved, arguments.metrics
    if "" in targets:
        arguments.parser.error(
            "--on-problem, --on-resolved or --metrics is empty. Is a variable unset?"
        )
    if not any(targets) and arguments.hold is None:
        return None
    from memwhy.alerts.starter import Alerts

    hold_s = HOLD_S if arguments.hold is None else arguments.hold
    return Alerts(arguments.on_problem, arguments.on_resolved, hold_s, arguments.metrics)

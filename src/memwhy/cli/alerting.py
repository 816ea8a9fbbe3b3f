"""The options by which `run` and `watch` speak while the job runs."""

from __future__ import annotations

import argparse

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from memwhy.alerts.starter import Alerts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-problem",
        metavar="CMD",
        help="a shell command to run for each new problem, and when a limit is near",
    )
    parser.add_argument(
        "--metrics", metavar="FILE|HOST:PORT", help="keep Prometheus metrics of the verdict there"
    )


def alerts_for(arguments: argparse.Namespace) -> Alerts | None:
    if arguments.on_problem is None and arguments.metrics is None:
        return None
    if "" in (arguments.on_problem, arguments.metrics):
        arguments.parser.error("--on-problem or --metrics is empty. Is a variable unset?")
    from memwhy.alerts.starter import Alerts

    return Alerts(arguments.on_problem, arguments.metrics)

"""Record a job, then print the report on stderr. Exits as the job did."""

import argparse

from memwhy.cli import alerting
from memwhy.cli.arguments import add_allow, add_max_size, duration, require_linux, size
from memwhy.errors import MemwhyError

EXAMPLE = "example:\n  memwhy run -o recording -- mpiexec -n 4 python job.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memwhy run [OPTION...] -- COMMAND"
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="where to record (default: memwhy-NAME-TIMESTAMP)")
    add("--for", dest="for_s", metavar="TIME", type=duration, help="end the job after this long")
    add("--limit", metavar="SIZE", type=size, help="a memory limit that memwhy cannot see")
    add_allow(parser)
    add("--follow", action="store_true", help="go on while any descendant lives, as for a daemon")
    alerting.add_arguments(parser)
    add("--job-id", metavar="ID", help="recorders with the same id and DIR share one run")
    add("--no-trace", action="store_true", help="load nothing into the job, and get no stacks")
    add("--no-holders", action="store_true", help="never read the job's memory, and get no holders")
    add_max_size(parser)
    for name, words in (
        ("jfr", "have JVMs name a leak's line and field; this pauses them now and then"),
        ("heap-prof", "have Node name a leak's line and package; this pauses it now and then"),
    ):
        add(f"--{name}", dest="profilers", action="append_const", const=name, help=words)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    require_linux()
    from memwhy.record.launch import supervisor
    from memwhy.store import layout

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.parser.error("no command to run. Put it after `--`")
    try:
        companion = alerting.alerts_for(arguments)
    except MemwhyError:
        layout.note_refusal(arguments.output)
        raise
    return supervisor.run(
        command,
        output=arguments.output,
        for_s=arguments.for_s,
        limit_bytes=arguments.limit,
        allowed=dict(arguments.allow),
        job_id=arguments.job_id,
        trace=not arguments.no_trace,
        holders=not arguments.no_holders,
        follows=arguments.follow,
        companion=companion,
        profilers=tuple(sorted(set(arguments.profilers or ()))),
        max_size_bytes=arguments.max_size,
    )

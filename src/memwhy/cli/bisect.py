"""Find the commit, release or difference between environments that is at fault."""

import argparse
import sys

from memwhy.cli import output
from memwhy.cli.arguments import duration, interrupt_on_termination, require_linux

EXAMPLE = "example:\n  memwhy bisect package numpy -- python job.py"
NO_CULPRIT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = parser.add_subparsers(dest="form", metavar="FORM", required=True, prog=parser.prog)

    def form(name: str, what: str, usage: str, example: str) -> argparse.ArgumentParser:
        each = forms.add_parser(
            name,
            help=what,
            description=what,
            usage=f"%(prog)s {usage}\n{'':21}[--for TIME] [--json] [--unprotected] -- COMMAND",
            epilog=f"example:\n  memwhy bisect {name} {example}",
        )
        add = each.add_argument
        add("--for", dest="for_s", metavar="TIME", type=duration, help="end each trial after this")
        add("--json", action="store_true", help="print the result as JSON")
        add(
            "--unprotected",
            action="store_true",
            help="where mounts are not allowed, let trials change your checkout and environments",
        )
        each.set_defaults(parser=each)
        return each

    add = form(
        "git",
        "Search the commits of the repository that you are in.",
        "--good REV --bad REV [--build CMD]",
        "--good v1.7 --bad main --build make --for 30s -- ./server",
    ).add_argument
    add("--good", metavar="REV", required=True, help="a commit without the fault")
    add("--bad", metavar="REV", required=True, help="a commit with it")
    add("--build", metavar="CMD", help="a shell command that builds each commit")
    add = form(
        "package",
        "Search the releases of one package, from the active environment.",
        "NAME [--good V] [--bad V]",
        "numpy --good 1.14.6 --bad 1.16.0 -- python job.py",
    ).add_argument
    add("name", metavar="NAME", help="the package")
    add("--good", metavar="V", help="a release without the fault (default: search for one)")
    add("--bad", metavar="V", help="a release with it (default: the installed one)")
    add = form(
        "env",
        "Search the differences between two virtual or conda environments.",
        "GOOD_ENV BAD_ENV",
        "old-venv new-venv -- python job.py",
    ).add_argument
    add("good", metavar="GOOD_ENV", help="the folder of an environment without the fault")
    add("bad", metavar="BAD_ENV", help="the folder of one with it")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.command:
        arguments.parser.error("no command to run. Put it after `--`")
    require_linux()
    output.prepare_numpy()
    from memwhy.bisect import env, git, package
    from memwhy.bisect.search import Request
    from memwhy.render.comparison import bisection_sections
    from memwhy.render.progress import TrialProgress
    from memwhy.render.terminal import print_sections

    interrupt_on_termination()
    ends = arguments.good, arguments.bad
    try:
        with TrialProgress() as progress:
            request = Request(arguments.command, arguments.for_s, progress, arguments.unprotected)
            if arguments.form == "git":
                result = git.bisect_git(request, *ends, arguments.build)
            elif arguments.form == "package":
                result = package.bisect_package(request, arguments.name, *ends)
            else:
                result = env.bisect_env(request, *ends)
    except KeyboardInterrupt:
        print("memwhy: interrupted. The same command resumes the search.", file=sys.stderr)
        raise
    if arguments.json:
        output.print_json(result)
    else:
        print_sections(bisection_sections(result), sys.stdout)
    return 0 if result.culprits else NO_CULPRIT

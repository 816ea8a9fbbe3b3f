"""`--completion SHELL`: prints a script that completes commands, flags and paths."""

import argparse

SHELLS = ("bash", "zsh", "tcsh")
# An argument with one of these metavars is completed as a path.
_PATHS = ("DIR", "FILE", "PATH", "SOURCE", "BEFORE", "AFTER", "GOOD_ENV", "BAD_ENV", "COMMAND")


def _mark_paths(parser: argparse.ArgumentParser, as_files: object) -> None:
    """Tell shtab which arguments are paths, in this parser and all of its subcommands."""
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for each in action.choices.values():
                if isinstance(each, argparse.ArgumentParser):
                    _mark_paths(each, as_files)
        elif action.metavar in _PATHS:
            vars(action)["complete"] = as_files


class PrintCompletion(argparse.Action):
    """The action of `--completion`, which prints the script and exits."""

    def __call__(
        self, parser: argparse.ArgumentParser, _: object, shell: object, __: object = None
    ) -> None:
        import shtab

        _mark_paths(parser, shtab.FILE)
        print(shtab.complete(parser, str(shell)), flush=True)
        parser.exit()

"""`bisect git`: finds the commit that brought the fault, or fixed it.

git's own bisect chooses each commit to try, so merges are handled as git handles them. It runs in a
throwaway clone.
"""

from pathlib import Path

from memwhy.bisect.checkout import Checkout, git
from memwhy.bisect.search import Request, Search, trials_for
from memwhy.bisect.tools import TrialError
from memwhy.bisect.workspace import open_workspace
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Culprit, Direction

SHORT_HASH_CHARS = 10


def _resolve_commit(root: Path, revision: str) -> str:
    try:
        return git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except TrialError:
        raise MemwhyError(
            f"{revision!r} is not a commit in {root}. Check its spelling, or fetch it."
        ) from None


def _narrow(
    search: Search, folder: Path, old: str, new: str, is_fix: bool
) -> tuple[list[str], str]:
    """Bisect from `old` to `new` in the clone at `folder`.

    Returns the commits that may be the first to behave like `new`, newest first, and a parent of
    theirs that behaves like `old`. There are several if skipped commits hide the culprit.
    """
    olds, skipped = [old], set[str]()
    git(folder, "bisect", "start", "--no-checkout", "--term-old=old", "--term-new=new", new, old)
    while True:
        left = git(folder, "rev-list", "--topo-order", new, "--not", *olds).split()
        untried = set(left) - skipped - {new}
        if not untried:
            parents = git(folder, "rev-parse", f"{left[-1]}^@").split()
            return left, next((each for each in parents if each in olds), olds[-1])
        search.trials_left = trials_for(len(untried) + 1)
        commit = git(folder, "rev-parse", "BISECT_HEAD")
        outcome = search.test(commit)
        if outcome == "skipped":
            word, skipped = "skip", skipped | {commit}
        elif (outcome == "good") == is_fix:
            word, new = "new", commit
        else:
            word, olds = "old", [*olds, commit]
        try:
            git(folder, "bisect", word, commit)
        except TrialError:  # git also fails when only skipped commits are left, which is no error
            if git(folder, "rev-parse", "BISECT_HEAD") == commit and (
                set(git(folder, "rev-list", new, "--not", *olds).split()) - skipped - {new}
            ):
                raise


def _search(search: Search, folder: Path, good: str, bad: str, base: str) -> Bisection:
    """Run the two ends, and then find the culprit between them. `base` is their merge base."""
    count = int(git(folder, "rev-list", "--count", f"{good}...{bad}"))
    search.trials_left = trials_for(count) + 2
    if ending := search.learn(good, bad):
        return ending
    # If the ends are on two branches and their fork is bad, the good branch has gained a fix.
    is_fix = search.test(base) == "bad"
    old, new = (base, good) if is_fix else (good, bad)
    suspects, neighbour = _narrow(search, folder, old, new, is_fix)
    subjects = [git(folder, "log", "-1", "--format=%s", commit) for commit in suspects]
    direction: Direction = "fixed" if is_fix else "introduced"
    is_range = len(suspects) > 1
    return search.answer(
        f"One of {len(suspects)} commits"
        if is_range
        else f"Commit {suspects[0][:SHORT_HASH_CHARS]}",
        direction,
        [Culprit("commit", *each) for each in zip(suspects[::-1], subjects[::-1], strict=True)],
        (suspects[0], neighbour) if is_fix else (neighbour, suspects[0]),
        is_range,
    )


def bisect_git(request: Request, good_name: str, bad_name: str, build: str | None) -> Bisection:
    """Search the repository of the working folder. `build` is a shell command for each commit."""
    try:
        root = Path(git(Path.cwd(), "rev-parse", "--show-toplevel"))
    except TrialError as error:
        raise MemwhyError(f"this is no git repository ({error}). Run it in the checkout.") from None
    good, bad = _resolve_commit(root, good_name), _resolve_commit(root, bad_name)
    if good == bad:
        raise MemwhyError(f"{good_name!r} and {bad_name!r} are the same commit. Give two.")
    try:
        base = git(root, "merge-base", good, bad)
    except TrialError:
        raise MemwhyError(
            f"{good_name!r} and {bad_name!r} share no history. If the clone is shallow, run "
            "`git fetch --unshallow`."
        ) from None
    with open_workspace(
        request.command,
        request.for_s,
        good,
        bad,
        build,
        allows_unprotected=request.allows_unprotected,
    ) as workspace:
        try:
            checkout = Checkout(
                root, workspace.scratch, workspace.protection, request.command, build
            )
            search = Search(request, workspace, checkout.prepare)
            return _search(search, checkout.folder, good, bad, base)
        except TrialError as error:
            raise MemwhyError(f"the search cannot go on: {error}.") from None

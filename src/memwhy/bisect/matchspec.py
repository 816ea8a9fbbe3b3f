"""Whether a conda package meets another's `depends`, such as `hdf5 >=1.14.3,<1.14.4.0a0 nompi_*`.

The only library for this is larger than all of memwhy, and package records use a small part of
the language: a name, versions and a build.
"""

import operator
import re
from fnmatch import fnmatchcase
from itertools import zip_longest

_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
# Words sort before numbers, so 1.2a0 is before 1.2. But "dev" sorts before every other word, and
# "post" after every number.
_RANKS = {"dev": -2, "post": 1}
_ZERO = (0, 0, "")

# The text between two dots, as runs of digits or letters. Each run is a rank, a number and a word.
_Part = list[tuple[int, int, str]]


def _parts(version: str) -> list[_Part]:
    """Split a version into its epoch and its dotted parts, in a form that sorts as conda does."""
    epoch, _, rest = version.lower().partition("+")[0].rpartition("!")
    return [
        [
            (0, int(word), "") if word.isdecimal() else (_RANKS.get(word, -1), 0, word)
            for word in re.findall(r"\d+|\D+", part if part[:1].isdecimal() else f"0{part}")
        ]
        for part in [epoch or "0", *re.split(r"[._-]", rest)]
    ]


def _order(one: list[_Part], other: list[_Part]) -> int:
    """Return -1, 0 or 1 as `one` is older than, equal to or newer than `other`."""
    for left, right in zip_longest(one, other, fillvalue=[_ZERO]):
        for a, b in zip_longest(left, right, fillvalue=_ZERO):
            if a != b:
                return -1 if a < b else 1
    return 0


def _meets(version: str, term: str) -> bool:
    """Whether `version` meets one term, such as `>=1.2` or `1.2.*`."""
    wanted = term.lstrip("=!<>~")
    sign, stem = term.removesuffix(wanted), wanted.rstrip(".*")
    if not stem:
        return True
    own, bound = _parts(version), _parts(stem)
    if sign == "~=":
        return _order(own, bound) >= 0 and not _order(own[: len(bound) - 1], bound[:-1])
    if sign == "=" or (wanted.endswith("*") and sign in ("", "==", "!=")):
        return (not _order(own[: len(bound)], bound)) != (sign == "!=")
    return bool(_OPERATORS.get(sign, operator.eq)(_order(own, bound), 0))


def split(spec: str) -> tuple[str, str]:
    """Return a spec's package name, and its versions and build."""
    name = re.split(r"[\s=!<>~\[]", spec, maxsplit=1)[0]
    return name, spec.removeprefix(name).partition("[")[0].strip()


def matches(wanted: str, version: str, build: str) -> bool:
    """Whether a package's version and build meet `wanted`, which is a spec without its name."""
    versions, builds, *_ = *re.sub(r"(?<=[,|=<>])\s+|\s+(?=[,|])", "", wanted).split(), "*", "*"
    return fnmatchcase(build, builds) and any(
        all(_meets(version, term) for term in choice.split(",")) for choice in versions.split("|")
    )

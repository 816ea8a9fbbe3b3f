"""`bisect env` on real conda environments, whose packages pin each other."""

import os

import pytest
from support import PROGRAMS, conda_environment
from support.bisecting import bisect, culprits

pytestmark = [pytest.mark.systems, pytest.mark.timeout(1800)]


def test_the_library_is_named_and_not_what_must_change_with_it(tmp_path):
    good, bad = (
        conda_environment("python=3.12", "h5py=3.16", f"hdf5={version}=nompi*")
        for version in ("1.14.6", "2.1.0")
    )
    command = ["--", "python", PROGRAMS / "many_datasets.py"]
    result = bisect(tmp_path, "env", good, bad, *command, env=dict(os.environ))
    assert (culprits(result), result["is_range"]) == ([("hdf5", "2.1.0")], False)
    assert "skipped" not in [trial["outcome"] for trial in result["trials"]]
    assert "h5py" in result["summary"].partition("cannot be swapped without")[2]

"""Stages, declared bounds and the flags of the judge, on real processes."""

import pytest
from support import memwhy_inline, needs, wait_for_process

pytestmark = pytest.mark.unreported

STAGES = """
    def load(mib):
        return [bytes(1000) + b"x" for _ in range(mib << 10)]

    orders = b"o" * (40 << 20)
    refunds = b"r" * (40 << 20)
    rows = load(4)
"""


def test_a_finished_script_is_healthy_however_short(record, script):
    run = record(*script(STAGES))
    assert run.report["verdict"] == "healthy"
    assert run.report["request_bytes"] > 80 << 20
    assert run.report["detection_floor_bytes_per_second"] > 0
    assert memwhy_inline("check", run.folder).returncode == 0
    undecided = memwhy_inline("check", run.folder, "--max-growth", "10M/h")
    assert (undecided.returncode, "enough work" in " ".join(undecided.stdout.split())) == (2, True)


def test_the_recorder_tells_a_scripts_stages_from_its_loops(hold, script):
    run = hold(
        *script(STAGES.replace("load(4)", "load(40)") + "    open(0).read()\n"),
        least_bytes=100 << 20,
    )
    lines = {x.caller.line: x.is_straight_line for x in run.root.sites.sites if x.caller}
    assert [lines[2], lines[4], lines[5]] == [False, True, True]
    assert "ACCOUNTS" in memwhy_inline("report", run.folder, "--explain").stdout


def test_redis_declares_its_bound_before_it_overwrites_its_arguments(start, finish, tmp_path):
    needs("redis-server")
    options = "--port", "0", "--unixsocket", "socket", "--requirepass", "hunter22"
    supervisor = start("redis-server", *options, "--maxmemory", "64mb")
    server = wait_for_process(tmp_path / "recording", lambda each: "declared-bound" in each.facts)
    supervisor.terminate()
    finish(supervisor)
    assert server.facts["declared-bound"] == f"maxmemory anonymous {64 << 20}"


def test_an_allowance_is_recorded_with_the_run(record):
    run = record("true", flags=["--allow", "shop.CACHE=1G"])
    assert "`shop.CACHE`" in " ".join(each["summary"] for each in run.report["blind_spots"])
    refused = memwhy_inline("report", run.folder, "--allow", "1G")
    assert (refused.returncode, "NAME=SIZE" in refused.stderr) == (2, True)

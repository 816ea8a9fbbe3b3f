"""The library call that is shown beneath the user's line, and the advice for a leaked handle."""

import pytest
from support.synthetic import T, process, recording

from memwhy.diagnose import diagnose
from memwhy.model.sites import Frame, Site
from memwhy.render.description.sites import what_of


def line(source="work()"):
    return Frame("main", "/srv/job.py", 7, origin="user", source=source)


def python(function, class_name=None, package="sklearn", file="encoders.py"):
    return Frame(
        function,
        f"/env/{package}/{file}",
        1,
        None,
        None,
        "package",
        package,
        "1.0",
        class_name=class_name,
    )


def native(function, library):
    return Frame(function, None, None, f"/usr/lib/{library}", 1)


def leak(*outermost_first, kind="block"):
    site = Site(kind, outermost_first[::-1], block_bytes=4096)
    return diagnose(recording(process(20 + 2 * T, {site: 2 * T}))).findings[0]


@pytest.mark.parametrize(
    ("below", "words"),
    [
        (
            [python("wrapped"), python("transform", "Encoder"), python("_check")],
            "Encoder.transform in",
        ),
        ([python("__init__", "Plot"), python("__init__", "Menu")], "from Plot in sklearn"),
        (
            [python("train", "Trainer"), python("evaluation_loop", "Trainer"), python("concat")],
            "Trainer.train > Trainer.evaluation_loop in",
        ),
        (
            [python("fit", "Tree"), python("zeros", package="numpy")],
            "Tree.fit in sklearn, through numpy",
        ),
        ([native("ffi_call", "libffi.so.8"), native("d2i_X509", "libcrypto.so.3")], "d2i_X509 in"),
    ],
)
def test_the_librarys_public_call_is_shown(below, words):
    assert words in what_of(leak(line(), *below).sites[0])


def test_a_line_that_only_ran_while_a_pool_filled_is_not_stated_as_a_fact():
    def site(source):
        pool = Frame("pages_map", None, None, "/env/duckdb.so", 1, "package", "duckdb", "1.0")
        return leak(line(source), pool, Frame(), kind="reservation").sites[0]

    assert "inferred" in what_of(site("db.execute(query)"))
    assert site("time.sleep(1)").caller is None


@pytest.mark.parametrize(
    ("below", "freeing_call"),
    [
        (
            [native("VecCreateMPI", "libpetsc.so.3"), native("MPI_Comm_dup", "libmpi.so.12")],
            "VecDestroy",
        ),
        ([native("H5Dopen2", "libhdf5.so.103")], "H5Dclose"),
        # A library's own handles are not the user's to close.
        ([native("nc_open", "libnetcdf.so.19"), native("H5Fopen", "libhdf5.so.103")], None),
    ],
)
def test_a_leaked_handle_is_told_with_the_call_that_frees_it(below, freeing_call):
    in_c = Frame("main", "/srv/job.c", 7, "/srv/job", 1, "user")
    advice = leak(in_c, *below).advice
    assert f"`{freeing_call}`" in advice if freeing_call else "closed with" not in advice


def test_python_is_told_to_free_a_handle_only_if_it_made_the_call_itself():
    made = native("deflateInit2_", "libz.so.1")
    module = Frame("zlib_compressobj", None, None, "/py/zlib.so", 1, "interpreter")
    assert "deflateEnd" not in leak(line(), module, made).advice
    assert "deflateEnd" in leak(line(), native("ffi_call", "libffi.so.8"), made).advice

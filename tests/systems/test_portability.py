"""The tracer on old and other systems, and under the sanitizers."""

import re
import subprocess
from pathlib import Path

import pytest
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from support import MIB, PROGRAMS, ROOT, conda_environment, needs, site_in

from memwhy.record.launch.environment import job_environment

INSTALLED = Path(job_environment([], "", "tables")[b"LD_PRELOAD"].decode()).parent


@pytest.mark.parametrize("name", ["libmemwhy.so", "libmemwhy-new.so", "libmemwhy-portable.so"])
def test_the_tracer_needs_only_glibc_2_28(name):
    with (INSTALLED / name).open("rb") as file:
        elf = ELFFile(file)
        needed = {tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
        wanted = elf.get_section_by_name(".gnu.version_r").iter_versions()
        versions = [version.name for _, each in wanted for version in each]
    assert all(re.match(r"lib(c|dl|m|pthread)\.so|ld-linux", each) for each in needed)
    assert max([*map(int, each.removeprefix("GLIBC_").split("."))] for each in versions) <= [2, 28]


@pytest.mark.parametrize("name", ["libmemwhy.so", "libmemwhy-portable.so"])
def test_the_tracers_variables_fit_in_one_page(name):
    with (INSTALLED / name).open("rb") as file:
        segments = ELFFile(file).iter_segments("PT_LOAD")
        (data,) = (each for each in segments if each["p_flags"] & P_FLAGS.PF_W)
    assert data["p_vaddr"] % 4096 + data["p_memsz"] <= 4096


@pytest.fixture
def tracer(tmp_path):
    def tracer(*options):
        cmake = ["cmake", "-S", ROOT, "-B", tmp_path / "tracer", "-DMEMWHY_WERROR=ON", *options]
        subprocess.run(cmake, check=True)
        subprocess.run(["cmake", "--build", tmp_path / "tracer", "-t", "memwhy"], check=True)
        return tmp_path / "tracer" / "libmemwhy.so"

    return tracer


@pytest.fixture
def passes(record, tmp_path):
    """The storm is survived, and a leak is traced to its function."""

    def passes(compiler, *before):
        for source, *flags in [
            ("plugin.c", "-shared", "-fPIC", "-DENTRY=entry"),
            ("storm.c", "-ldl"),
            ("grow.c",),
        ]:
            command = [*compiler, "-O2", "-g", "-pthread", PROGRAMS / source, *flags]
            subprocess.run([*command, "-o", tmp_path / source.removesuffix(".c")], check=True)
        run = record(*before, "./storm", "./plugin", "20")
        assert (run.status, run.stdout) == (0, "survived\n"), run.stderr
        run = record(*before, "./grow", "thread", "6")
        assert run.status == 0, run.stderr
        assert site_in(run.report["peak_sites"], "leak_on_a_thread")["bytes"] > 12 * MIB

    return passes


@pytest.mark.systems
def test_under_the_undefined_behaviour_sanitizer(tracer, passes):
    flags = "-fsanitize=undefined,bounds-strict -fsanitize-undefined-trap-on-error"
    passes(["cc"], "env", f"LD_PRELOAD={tracer(f'-DCMAKE_C_FLAGS={flags} -fstack-protector-all')}")


@pytest.mark.systems
def test_on_aarch64(tracer, passes):
    needs(compiler := "aarch64-linux-gnu-gcc", "qemu-aarch64")
    library = tracer(f"-DCMAKE_C_COMPILER={compiler}")
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_PRELOAD={library}"]
    passes([compiler], "env", "-u", "LD_PRELOAD", *qemu)


@pytest.mark.systems
@pytest.mark.timeout(900)
def test_on_glibc_2_28(passes):
    needs("bwrap")
    old = conda_environment("sysroot_linux-64=2.28", "libgcc")
    root = old / "x86_64-conda-linux-gnu" / "sysroot"
    link = f"-Wl,--disable-new-dtags,-rpath={root}/lib64:{old}/lib"
    link += f",-dynamic-linker={root}/lib64/ld-2.28.so"
    compiler = ["cc", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", link]
    passes(compiler, "bwrap", "--dev-bind", "/", "/")

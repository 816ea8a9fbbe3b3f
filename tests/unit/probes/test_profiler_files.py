"""The files that the runtimes' profilers leave, and those of the job that name their frames."""

import base64
import json
import random
import time
import zipfile

import pytest

from memwhy.probes.runtimes.jvm import jars, jfr_file, samples
from memwhy.probes.runtimes.node.frames import V8Call, frames_of, with_inlined

SOURCE = """\
// A cache.
export function remember(key: string) {
  const value = load(key);
  cache.set(key, value);
}
"""
SCRIPT = "var a=1;function r(e){c.set(e,l(e))}"
# `function` at column 8, its name at 17 and its parameters at 18 are all on the source's line 2.
MAP = {"version": 3, "sources": ["../src/cache.ts"], "names": ["remember"]}
MAP |= {"mappings": "QACO,SAASA,CAAQ"}


def frame_of(path, line=0, column=18, callee="set", function="r"):
    step = V8Call(function, f"file://{path}", line, column, callee)
    return frames_of([step], "", time.time_ns() + 10**9)[step]


@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_source_map_gives_the_file_function_and_line(tmp_path, is_inline, encoding):
    for folder in ("src", "dist"):
        (tmp_path / folder).mkdir()
    (tmp_path / "src/cache.ts").write_text(SOURCE, encoding, newline="\r\n")
    (tmp_path / "dist/app.js.map").write_text(json.dumps(MAP), encoding)
    inline = "data:application/json;base64," + base64.b64encode(json.dumps(MAP).encode()).decode()
    url = inline if is_inline else "app.js.map"
    (tmp_path / "dist/app.js").write_text(f"{SCRIPT}\n//# sourceMappingURL={url}\n", encoding)
    frame = frame_of(tmp_path / "dist/app.js").frame
    assert (frame.file, frame.function, frame.line) == (f"{tmp_path}/src/cache.ts", "remember", 4)
    assert frame.source == "cache.set(key, value);"


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"sources": 1}', '{"sources":[],"mappings":"!"}']
)
def test_a_damaged_source_map_leaves_the_scripts_own_line(tmp_path, content):
    (tmp_path / "app.js.map").write_text(content)
    (tmp_path / "app.js").write_text(f"{SCRIPT}\n//# sourceMappingURL=app.js.map")
    assert frame_of(tmp_path / "app.js").frame[:3] == ("r", f"{tmp_path}/app.js", 1)


def test_an_npm_package_has_its_version(tmp_path):
    (folder := tmp_path / "node_modules/@scope/name").mkdir(parents=True)
    (folder / "package.json").write_text('{"version": "1.2.3"}')
    frame = frame_of(folder / "lib/index.js").frame
    assert (frame.origin, frame.package, frame.version) == ("package", "@scope/name", "1.2.3")


def test_a_script_that_is_its_own_url_is_not_recorded():
    step = V8Call("f", "data:text/javascript,const token='secret'", 0, 0, "")
    assert "secret" not in str(frames_of([step], "", 0).values())


def test_inlined_calls_come_from_a_stack_that_has_them():
    inner, middle, outer, other = (("f", name, 0, 0) for name in "abcd")
    whole = inner, middle, outer
    assert with_inlined((inner, outer), [whole, (other, inner, middle, outer)]) == whole


def jar(path, *classes, manifest=""):
    with zipfile.ZipFile(path, "w") as packed:
        for name in classes:
            packed.writestr(f"{name.replace('.', '/')}.class", "")
        packed.writestr("META-INF/MANIFEST.MF", manifest)
    return str(path)


def test_which_java_classes_are_a_librarys(tmp_path):
    classes = ["com.acme.Main", "com.acme.db.Store", "io.netty.Pool", "org.h2.Driver"]
    paths = [
        jar(tmp_path / "app.jar", classes[0], classes[3], manifest="Main-Class: com.acme.Main\r\n"),
        jar(tmp_path / "store-1.0.jar", classes[1]),
        jar(tmp_path / "netty-4.1.jar", classes[2]),
    ]
    assert jars.libraries_of(classes, paths, "app.jar") == {
        "io.netty.Pool": ("netty", "4.1"),
        "org.h2.Driver": ("org.h2", "unknown"),
    }


def test_a_jar_whose_version_is_only_in_mavens_properties(tmp_path):
    path = jar(tmp_path / "core.jar", manifest="Manifest-Version: 1.0\r\n")
    with zipfile.ZipFile(path, "a") as packed:
        packed.writestr("META-INF/maven/org.shaded/other/pom.properties", "version=9\n")
        packed.writestr("META-INF/maven/org.acme/core/pom.properties", "version=2.14.1\n")
    assert jars.versions([path]) == {"core": "2.14.1"}


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_flight_recorder_file_gives_nothing(seed):
    body = random.Random(seed).randbytes(400)
    sizes = (68 + len(body), 0, 68, 0, 0, 0, 10**9)
    header = jfr_file.MAGIC + bytes(4) + b"".join(n.to_bytes(8, "big") for n in sizes) + bytes(4)
    assert samples.read(header + body) is None
    assert samples.read((header + body)[: 1 + seed * 20]) is None

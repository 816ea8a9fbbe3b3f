"""Small repositories, wheels and conda packages for the tests of `bisect`."""

import base64
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

from uv import find_uv_bin

from support import MEMWHY


def settings(folder, **more):
    """Return environment variables under which only the test's own packages can be found."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_", "VIRTUAL"))
    }
    own = {"XDG_CACHE_HOME": f"{folder}/cache", "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    # The environment that the tests run in is large, and a search might copy it.
    own["PATH"] = ":".join(
        each for each in os.get_exec_path() if not each.startswith(sys.prefix + "/")
    )
    return inherited | own | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{folder}/wheels"} | more


def bisect(folder, *arguments, cwd=None, env=None):
    """Run `memwhy bisect`, check its exit status and that it cleaned up, and return its JSON."""
    form, *rest = map(str, arguments)
    done = subprocess.run(
        [MEMWHY, "bisect", form, "--json", *rest],
        cwd=cwd or folder,
        env=env or settings(folder),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["culprits"] else 1)
    assert not list(folder.glob("cache/memwhy/bisect/*"))
    return result


def culprits(result):
    return [(each["name"], each["value"]) for each in result["culprits"]]


def snapshot(*folders):
    """Return each file's hash and each link's target, to show later that nothing changed."""
    return {
        path: os.readlink(path) if path.is_symlink() else hashlib.sha256(path.read_bytes()).digest()
        for folder in folders
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


def commit(folder, message, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", *files)
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def holding(megabytes):
    """Return a line of Python that allocates and keeps this many MiB."""
    return f"held = b'x' * ({megabytes} << 20)\n"


def wheel(folder, name, version, source, requires=(), module=None):
    """Write a wheel with one module into `folder`/wheels."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        module or f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }

    def line(path, text):
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
        return f"{path},sha256={digest.rstrip('=')},{len(text)}\n"

    files[f"{info}/RECORD"] = "".join(line(*each) for each in files.items()) + f"{info}/RECORD,,\n"
    (folder / "wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "wheels" / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def venv(folder, name, *packages):
    """Make the environment `folder`/`name`, with packages from `folder`/wheels."""
    env = settings(folder)
    subprocess.run(
        [find_uv_bin(), "venv", "-q", "-p", sys.executable, folder / name], env=env, check=True
    )
    install = [find_uv_bin(), "pip", "install", "-q", "--no-index", "-f", folder / "wheels"]
    subprocess.run([*install, "-p", folder / name, *packages], env=env, check=True)
    return folder / name


def conda_channel(folder, packages, depends=()):
    """`packages` maps a name and a version to the text of the package's one file, share/NAME."""
    (noarch := folder / "channel" / "noarch").mkdir(parents=True)
    listed = {}
    for (name, version), text in packages.items():
        index = {"name": name, "version": version, "build": "0", "build_number": 0}
        index["depends"] = dict(depends).get((name, version), [])
        index |= {"subdir": "noarch", "noarch": "generic"}
        files = {"info/index.json": json.dumps(index), "info/files": f"share/{name}\n"}
        path = noarch / f"{name}-{version}-0.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member, content in (files | {f"share/{name}": text}).items():
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content.encode()))
        data = path.read_bytes()
        listed[path.name] = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (noarch / "repodata.json").write_text(json.dumps({"packages": listed}))
    return noarch.parent.as_uri()

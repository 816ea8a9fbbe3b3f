"""Listing and installing ask the same indexes. The installer is the real uv, on loopback.

uv's documentation, "Package indexes": it stops at the first index that has a package, the default
index comes last, an explicit one serves only what `tool.uv.sources` pins to it, and a named one
takes its login from UV_INDEX_<NAME>_USERNAME and _PASSWORD. pip asks every index.
"""

import base64
import os
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.bisecting import settings, venv, wheel

from memwhy.bisect import environments
from memwhy.bisect.copies import EnvironmentCopy
from memwhy.bisect.indexes import releases, uv_settings
from memwhy.bisect.indexes.settings import indexes_of
from memwhy.bisect.tools import TrialError, run_uv
from memwhy.errors import MemwhyError

OFFERED = {"public": ["9"], "private": ["1", "2"], "locked": ["1", "2"], "empty": []}
LOGIN = "Basic " + base64.b64encode(b"ann:s3cret/").decode()


class Handler(BaseHTTPRequestHandler):
    """Serves /INDEX/NAME/ and /INDEX/FILE.whl. An index with a number for a name answers that."""

    def __init__(self, folder, asked, *arguments):
        self.folder, self.asked = folder, asked
        super().__init__(*arguments)

    def log_message(self, *_):
        pass

    def answer(self):
        index, name = self.path.split("/")[1:3]
        if name == "thing" and index not in self.asked:
            self.asked.append(index)
        if index.isdecimal():
            return int(index), b""
        if index == "locked" and self.headers["Authorization"] != LOGIN:
            return 401, b""
        if name.endswith(".whl"):
            return 200, (self.folder / "wheels" / name).read_bytes()
        files = [f"thing-{each}-py3-none-any.whl" for each in OFFERED[index] if name == "thing"]
        links = "".join(f'<a href="../{each}" data-yanked="why">{each}</a>' for each in files)
        return 200 if links else 404, links.encode()

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Sets variables and writes files, with @ for the server. Returns the indexes it is asked."""
    for version in ("0", "1", "2", "9"):
        wheel(tmp_path, "thing", version, "")
    venv(tmp_path, "env", "thing==0")
    asked = []
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, tmp_path, asked))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    own = {k: v for k, v in settings(tmp_path).items() if not k.startswith(("PIP_", "UV_"))}
    own |= dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"), str(tmp_path))
    # Whatever goes wrong, no request leaves this machine.
    own = {k: v for k, v in own.items() if not k.lower().endswith("_proxy")}
    own |= {"HTTPS_PROXY": f"http://127.0.0.1:{server.server_port}", "PIP_CONFIG_FILE": os.devnull}
    for name in os.environ.keys() - own.keys():
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)

    def configure(given):
        for name, text in (own | given).items():
            address = f"127.0.0.1:{server.server_port}"
            value = text.replace("LOGIN@/", f"http://ann:s3cret%2F@{address}/")
            value = value.replace("@/", f"http://{address}/")
            if name in given and name.endswith(".toml"):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text(value)
            else:
                monkeypatch.setenv(name, value)
        return asked

    yield configure
    server.shutdown()
    server.server_close()


def index(name, more="", table="index"):
    return f'[[{table}]]\nname = "{name}"\nurl = "@/{name}"\n{more}\n'


PUBLIC = {"UV_DEFAULT_INDEX": "@/public"}
CREDENTIALS = {"UV_INDEX_LOCKED_USERNAME": "ann", "UV_INDEX_LOCKED_PASSWORD": "s3cret/"}
PINNED = '[tool.uv.sources]\nThing = { index = "locked" }\n'
PINNED += index("locked", "explicit = true", "tool.uv.index")


@pytest.mark.parametrize(
    ("given", "expected", "versions"),
    [
        (
            {"UV_INDEX_URL": "@/private", "uv.toml": index("public", "default = true")},
            ["private"],
            "12",
        ),
        (
            PUBLIC | {"UV_EXTRA_INDEX_URL": "@/private", "uv.toml": index("public")},
            ["private"],
            "12",
        ),
        (PUBLIC | {"UV_INDEX": "@/empty @/private"}, ["empty", "private"], "12"),
        (
            PUBLIC | {"PIP_EXTRA_INDEX_URL": "@/public", "uv.toml": index("private")},
            ["private"],
            "12",
        ),
        (
            PUBLIC | {"uv.toml": index("empty"), "uv/uv.toml": index("private")},
            ["empty", "private"],
            "12",
        ),
        (CREDENTIALS | {"UV_DEFAULT_INDEX": "locked=@/locked"}, ["locked"], "12"),
        (
            CREDENTIALS
            | {"uv.toml": index("locked", "default = true"), "PIP_INDEX_URL": "@/public"},
            ["locked"],
            "12",
        ),
        (PUBLIC | {"uv.toml": index("private", "explicit = true")}, ["public"], "9"),
        (PUBLIC | CREDENTIALS | {"pyproject.toml": PINNED}, ["locked"], "12"),
        (PUBLIC | {"uv.toml": index("403", "ignore-error-codes = [403]")}, ["403", "public"], "9"),
        (
            {"PIP_INDEX_URL": "@/private", "PIP_EXTRA_INDEX_URL": "@/public"},
            ["private", "public"],
            "129",
        ),
        (
            {"PIP_INDEX_URL": "@/private", "PIP_EXTRA_INDEX_URL": "@/public"}
            | {"uv.toml": 'index-strategy = "first-index"'},
            ["private"],
            "12",
        ),
        (PUBLIC | {"UV_INDEX": "LOGIN@/locked"}, ["locked"], "12"),
        ({"PIP_INDEX_URL": "LOGIN@/locked"}, ["locked"], "12"),
        (PUBLIC | {"pyproject.toml": PINNED.replace("@/", "LOGIN@/")}, ["locked"], "12"),
        (PUBLIC | {"UV_INDEX": "public=@/private", "uv.toml": index("public")}, ["private"], "12"),
    ],
)
def test_listing_and_installing_ask_alike(tmp_path, configure, given, expected, versions):
    asked = configure(given)
    origin = environments.find("env")
    indexes = indexes_of(origin.prefix)
    assert sorted(releases.releases("thing", origin.version, indexes)) == list(versions)
    assert asked == expected
    asked.clear()
    (tmp_path / "scratch").mkdir()
    copy = EnvironmentCopy(tmp_path / "scratch" / "env")
    copy.reset_to(origin)
    copy.install("thing", versions[-1], indexes, origin.pip)
    assert environments.find(str(copy.prefix)).pip["thing"].version == versions[-1]
    # Where uv is to ask them all, it asks them at once.
    assert (asked if indexes.stops_at_first else sorted(asked)) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [("429", "429. Try again"), ("503", "503. Try again"), ("locked", "401. Check your cred")],
)
def test_an_index_that_refuses_is_not_one_without_releases(configure, monkeypatch, name, words):
    asked = configure(PUBLIC | {"UV_INDEX": f"@/{name}"})
    monkeypatch.setattr(releases, "RETRY_PAUSES_S", ())
    with pytest.raises(MemwhyError, match=words):
        releases.releases("thing", (3, 11), indexes_of(environments.find("env").prefix))
    assert asked == [name]


def test_a_project_whose_settings_uv_would_ignore_stops_the_search(tmp_path, configure):
    """uv only warns, and would ask the public index for the private package."""
    broken = index("private", 'explicit = "maybe"', "tool.uv.index")
    asked = configure(PUBLIC | {"pyproject.toml": broken})
    with pytest.raises(MemwhyError, match=r"cannot parse pyproject\.toml"):
        indexes_of(tmp_path / "env")
    assert asked == []


def test_asking_uv_writes_no_file_of_the_users(tmp_path, configure):
    given = 'find-links = ["../wheels"]\n[pip]\noutput-file = "requirements.txt"'
    configure({"UV_DEFAULT_INDEX": "LOGIN@/locked", "uv/uv.toml": given})
    links = indexes_of(tmp_path / "env").links
    assert [link.url for link in links] == [(tmp_path / "wheels").as_uri()]
    assert not list(tmp_path.rglob("requirements.txt"))


@pytest.mark.parametrize("field", ["indexes", "Index", "explicit", "format", "index_strategy"])
def test_settings_in_an_unknown_form_are_not_guessed_at(configure, field):
    configure(PUBLIC | {"UV_INDEX": "@/private"})
    printed = run_uv(["pip", "install", "--show-settings", "thing"], {}).stdout.decode()
    assert len(uv_settings.parse(printed).indexes) == 2
    with pytest.raises(TrialError, match="does not know"):
        uv_settings.parse(printed.replace(f" {field}", " renamed"))

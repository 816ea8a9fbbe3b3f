"""What is masked before it is recorded, and which source lines and names may be recorded at all."""

import os

import pytest

from memwhy.masking.commands import MAX_COMMAND_CHARS, mask_command
from memwhy.masking.python_source import mask_python_line
from memwhy.probes.code import names, sources


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('password = b"hunter2"', 'password = b"***"'),
        ('api_key: bytes = b"hunter2"', 'api_key: bytes = b"***"'),
        ("self.token: str | None = rb'hunter2'", "self.token: str | None = rb'***'"),
        ('connect(host="db", password="hun" "ter2")', 'connect(host="db", password="***" "***")'),
        ('os.environ["API_KEY"] = "hunter2"', 'os.environ["API_KEY"] = "***"'),
        ('headers = {"secret": "hunter2", "n": 3}', 'headers = {"secret": "***", "n": 3}'),
        ('password = (\n    "hunter2" * size', '"***" * size'),
        ('dsn = "user:hunter2@tcp(db:3306)/shop"', 'dsn = "user:***@tcp(db:3306)/shop"'),
        ('password = os.environ["DB_PASSWORD"]', 'password = os.environ["DB_PASSWORD"]'),
        ("tokens = tokenizer(text, max_tokens=512)", "tokens = tokenizer(text, max_tokens=512)"),
    ],
)
def test_secrets_in_a_line_of_python_are_masked(source, shown):
    lines = source.split("\n")
    assert mask_python_line([*lines, ")"] if len(lines) > 1 else lines, len(lines)) == shown


@pytest.mark.parametrize(
    "command",
    [
        ["client", "-p", "hunter2"],
        ["client", "--key", "hunter2"],
        ["client", "--key=hunter2"],
        ["mysql", "-phunter2"],
        ["sh", "-c", "cd /srv && client -p hunter2 --fast"],
        ["server", "-dsn", "root:hunter2@tcp(db:3306)/shop"],
    ],
)
def test_a_secret_after_an_ambiguous_flag(command):
    assert " ".join(mask_command(command)) == " ".join(command).replace("hunter2", "***")


@pytest.mark.parametrize(
    "command",
    [
        ["redis-cli", "-p", "6379"],
        ["docker", "run", "-p", "127.0.0.1:8080:80/tcp"],
        ["curl", "--key", "certs/client.pem"],
        ["mkdir", "-p", "out"],
        ["srun", "-p", "gpu", "train"],
    ],
)
def test_ports_paths_and_partitions_stay(command):
    assert mask_command(command) == command


@pytest.mark.parametrize("overhang", range(1, 16))
@pytest.mark.parametrize("is_one_word", [True, False])
def test_a_url_is_masked_wherever_the_command_is_cut(overhang, is_one_word):
    url = "postgres://ann:hunter2hunter2@db/shop"
    filler = "x" * (MAX_COMMAND_CHARS - len("job  postgres://ann:") - overhang)
    words = ["job", f"{filler} {url}"] if is_one_word else ["job", filler, url]
    assert "ann:h" not in " ".join(mask_command(words))


def line_of(path, function, first_number, number):
    return sources.python_line(
        str(path), sources.version_of("", str(path)), function, first_number, number
    )


def test_a_line_comes_only_from_its_codes_own_source(tmp_path):
    (module := tmp_path / "job.py").write_text("import os\n\ndef work():\n    keep()\n")
    (template := tmp_path / "page.j2").write_text("{{ rows }}\n\nlogin\nswordfish\n")
    assert line_of(module, "work", 3, 4) == "keep()"
    assert line_of(module, "<module>", 1, 1) == "import os"
    assert line_of(module, "root", 3, 4) is None
    assert line_of(template, "root", 3, 4) is None
    assert line_of(template, "<module>", 1, 4) is None


def test_a_native_line_is_not_taken_from_a_file_that_is_newer_than_its_binary(tmp_path):
    (source := tmp_path / "a.c").write_text("int a;\nint b;\n")
    changed_ns = os.stat(source).st_mtime_ns
    assert sources.native_line(str(source), 2, built_ns=changed_ns + 1) == "int b;"
    assert sources.native_line(str(source), 2, built_ns=changed_ns - 1) is None


@pytest.mark.parametrize(
    ("name", "is_code"),
    [
        ("Order", True),
        ("_Order__lines", True),
        ("load.<locals>.Order", True),
        ("Order_swordfish", False),
        ("ann@example.com", False),
    ],
)
def test_a_name_must_be_written_in_the_code(name, is_code):
    words = names.words_in("def load():\n  class Order:\n    __lines = 'Order_' + key")
    assert names.is_from_code(name, [words]) == is_code

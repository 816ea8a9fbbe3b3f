"""What is kept, and what is masked, in output that is meant to be shared."""

import shlex
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memwhy.masking.harmless import harmless_command, harmless_mark, harmless_source
from memwhy.runtimes import INTERPRETERS


@pytest.mark.parametrize(
    "line",
    [
        "python -u train.py --epochs 10 --lr=3e-4 --data /data/set-1 --out runs/a -v",
        "/usr/bin/python3.11 -m package.module serve --port 8080 --config conf.yaml",
        "mpiexec -n 4 python -X faulthandler.py job.py 12 ../Input.dat",
        "mpiexec -np 4 solver mesh.h5",
        "uv run python job.py",
        "docker compose up -d",
        "gunicorn -w 4 -b 0.0.0.0:8000 shop.wsgi:application",
        "java -Xmx2g -XX:+UseZGC -XX:MaxMetaspaceSize=64m -cp lib/a.jar:. com.shop.Main 5",
        "java -jar app.jar server",
        "make -j8",
        "env OMP_NUM_THREADS=2 ./solver --size 224x224 --for 30s -- in.txt",
        "/Users/Ann/Documents/projects/job '/my files/a.csv' ''",
    ],
)
def test_a_plain_command_stays_whole(line):
    assert harmless_command(shlex.split(line), {"solver"}, INTERPRETERS) == shlex.split(line)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("job -p hunter", "job -p ***"),
        ("job --key hunter", "job --key ***"),
        ("job --key=hunter", "job --key=***"),
        ("job -phunter", "job -p***"),
        ("job -p123456", "job -p***"),
        ("job -kHunter2", "job -k***"),
        ("job --key -Hunter2", "job --key -H***"),
        ("job login ann hunter", "job login ann ***"),
        ("job -v --user ann hunter", "job -v --user *** ***"),
        ("job Hunter2", "job ***"),
        ("job --key hunter.two", "job --key ***"),
        ("job --key ann:hunter", "job --key ***"),
        ("job --key 4111111111111111", "job --key ***"),
        ("job aHVudGVyMg==", "job ***"),
        ("job --key /JalrXUtnFEMI/K7MDENG/bPxRfiCY", "job --key ***"),
        ("job --db postgres://db/shop?x=hunter", "job --db postgres://***"),
        ("env SEED=hunter job", "env SEED=*** ***"),
        ("java -Dstore=hunter Main", "java -Dstore=*** Main"),
        ("python -c 'connect(hunter)' hunter", "python -c *** ***"),
        ("node --key hunter app.js", "node --key *** app.js"),
        ("node -v hunter app.js", "node -v *** app.js"),
        ("sh -c 'job -p hunter'", "sh -c ***"),
        ("'server --key hunter'", "server --key ***"),
        ("'/opt/server --key hunter' ''", "/opt/server --key *** "),
    ],
)
def test_any_other_word_is_masked(line, shown):
    assert " ".join(harmless_command(shlex.split(line), (), INTERPRETERS)) == shown


@pytest.mark.parametrize(
    ("file", "line", "shown"),
    [
        ("a.py", "connect(\"admin\", 'x')", "connect(\"***\", '***')"),
        ("a.py", 'rows = b"x" * (n // 2)  # or "hunter"', 'rows = b"***" * (n // 2)'),
        ("a.py", r'f("a\"hunter", "", r"#")', 'f("***", "", r"***")'),
        ("a.py", 'f(f"{d["hunter"]} x")', 'f(f"***")'),
        ("a.py", 'f(f"{n} hunter", 1)', 'f(f"***", 1)'),
        ("a.py", 'run("""select hunter', 'run("""***'),
        ("a.py", 'hunter from t""", limit, "x")', '***""", limit, "***")'),
        ("a.py", 'f("""a " hunter""")', 'f("""***""")'),
        ("a.py", 'f("cut short, hunter\\', 'f("***'),
        ("a.py", "kept.append(r)  # hunter", "kept.append(r)"),
        ("a.c", 'p = strdup("hunter"); // hunter', 'p = strdup("***");'),
        ("a.cc", 'f(R"(a"hunter"b)"); /* hunter */', 'f(R"***");'),
        ("a.rs", 'f(r#"a"hunter"b"#)', 'f(r#"***"#)'),
        ("a.mjs", "this.#seen.push(row); // hunter", "this.#seen.push(row);"),
        ("a.rb", "seen << row # hunter", "seen << row"),
        ("a.go", "f(`hunter`)", "f(`***`)"),
        ("a.f90", "call f('it''s hunter') ! hunter", "call f('***''***')"),
    ],
)
def test_a_source_line_keeps_only_its_code(file, line, shown):
    assert harmless_source(line, file) == shown


@pytest.mark.parametrize(
    ("mark", "shown"),
    [
        ("round", "round"),
        ("Epoch 3/10, batch 5", "Epoch 3/10, batch 5"),
        ("step-3 loss=0.25", "step-3 loss=0.25"),
        ("login hunter", "login ***"),
        ("user=ann", "user=***"),
        ("Hunter2x", "***"),
    ],
)
def test_a_mark_keeps_its_kind_and_its_numbers(mark, shown):
    assert harmless_mark(mark) == shown


@given(
    st.lists(st.text(string.printable.replace("\n", "").replace("\r", ""), max_size=8), max_size=4),
    st.integers(0, 4),
)
def test_no_string_of_a_call_shows(texts, place):
    texts.insert(place, "hunter".join(texts[:2] or ["", ""]) + "hunter")
    assert "hunter" not in harmless_source(f"connect({', '.join(map(repr, texts))})", "a.py")

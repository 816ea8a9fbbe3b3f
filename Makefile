# Each target sets up what it needs. It takes Python 3.11 or newer and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(shell find launcher tracer src -name '*.[ch]')
# Without cached bytecode, each of the tests' many Pythons would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test check format accuracy replay soak curves overhead peers guest budgets lock
.PHONY: systems gpu wheel fuzz schemas interfaces

demo: .venv/installed
	$(BIN)/memwhy run -o build/demo --for 60s --limit 1G -- python examples/shop.py

# Many tests wait for a job that sleeps, so they can outnumber the cores.
test: .venv/installed
	$(BIN)/pytest -n 6 --dist loadgroup $(FLAGS)

systems: .venv/installed
	$(BIN)/pytest -m systems $(FLAGS)

gpu: .venv/installed
	$(BIN)/python tests/systems/gpu/check.py

# auditwheel refuses the tag unless the tracer's symbol versions allow it.
wheel: .venv/ready
	rm -rf build/wheel
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python --out-dir build/wheel
	$(BIN)/uvx --quiet --with patchelf auditwheel repair --only-plat --wheel-dir dist \
		--plat manylinux_2_28_$$(uname -m) build/wheel/*.whl

fuzz: .venv/installed
	$(BIN)/pip install --quiet atheris
	for reader in recording table jvm go pasted core; do \
		mkdir -p build/fuzz/$$reader; \
		$(BIN)/python tests/systems/fuzz.py $$reader build/fuzz/$$reader tests/data/pasted tests/data/threads \
			-max_len=4096 \
			-rss_limit_mb=2048 -timeout=20 -max_total_time=$(or $(SECONDS),120) \
			-artifact_prefix=build/fuzz/$$reader- || exit; \
	done

check: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/cmake -S . -B build/strict -DMEMWHY_WERROR=ON -DCMAKE_BUILD_TYPE=Release
	$(BIN)/cmake --build build/strict

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(C_SOURCES)

curves: .venv/installed
	$(BIN)/python benchmarks/curves.py

accuracy: .venv/installed
	$(BIN)/python benchmarks/accuracy.py $(or $(CASES),benchmarks/cases/*)

replay: .venv/installed
	$(BIN)/python benchmarks/replay.py $(or $(KEPT),benchmarks/corpus)

soak: .venv/installed
	$(BIN)/python benchmarks/soak/soak.py --for $(or $(FOR),600) $(SERVICES)

# Installs the peers too; heaptrack comes from the system's packages.
peers: .venv/installed
	$(BIN)/pip install --quiet django memray scalene
	$(BIN)/python benchmarks/overhead/measure.py --peers --rounds 3 --limit inf
	$(BIN)/python benchmarks/overhead/measure.py --peers --rounds 3 --alone --limit inf

guest: .venv/installed
	tests/systems/guest/run.sh $(BIN)/memwhy

overhead: .venv/installed
	$(BIN)/pip install --quiet django
	$(BIN)/python benchmarks/overhead/measure.py $(FLAGS)

budgets: .venv/installed
	$(BIN)/pip install --quiet guppy3
	$(BIN)/python benchmarks/budgets.py $(FLAGS)

interfaces: .venv/installed
	$(BIN)/python benchmarks/interfaces.py $(FLAGS)

schemas: .venv/installed
	$(BIN)/python -m memwhy.render.schema docs/schemas

lock: .venv/ready
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate -o requirements.lock

.venv/ready: requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	touch $@

.venv/installed: .venv/ready pyproject.toml CMakeLists.txt $(C_SOURCES)
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q src
	touch $@

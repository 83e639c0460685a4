BIN := .venv/bin
# The tests start thousands of Python processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The tests on Slurm mostly wait, and the others mostly compute. Each worker of those also imports PyTorch.
SLURM_WORKERS := 7
OTHER_WORKERS := 4
IN_SANDBOXES := $(BIN)/pytest --dist=worksteal --numprocesses=$(SLURM_WORKERS)
ON_SLURM := $(IN_SANDBOXES) tests/slurm
OFF_SLURM := $(BIN)/pytest --dist=worksteal --numprocesses=$(OTHER_WORKERS) $(addprefix --ignore=tests/,slurm guest packages)
PREFETCH := PYTHONPATH=$(CURDIR) $(BIN)/python tests/prefetch.py
# The older libraries hide the newer ones, but not the plugins that those offer to pytest.
OLDEST := PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin -p pytest_timeout

.PHONY: demo dashboard test test-extended test-newest test-oldest test-all test-guest test-packages test-gpu gpu-wheels lint
.PHONY: packages man test-ci fetch-servers fetch-collector compile-tests

demo: .venv/base
	$(BIN)/slurmrecover demo

dashboard: .venv/base
	$(BIN)/pip install --quiet --editable '.[fleet]'
	$(BIN)/slurmrecover demo --dashboard

test: lint
	$(OFF_SLURM) --ignore=tests/frameworks -m 'not slow and not extended'
	$(ON_SLURM) --ignore=tests/slurm/frameworks -m 'not slow and not extended'

test-extended: .venv/frameworks
	$(OFF_SLURM) -m 'extended and not slow'
	$(ON_SLURM) -m 'extended and not slow'

test-newest: .venv/dev
	SLURMRECOVER_SLURM=26.05 $(IN_SANDBOXES) tests/slurm/recovery -m 'not slow and not extended'

test-oldest: .venv/oldest/ready
	$(OLDEST) --numprocesses=2 tests/trainers/test_lightning.py tests/trainers/test_transformers.py -m '$(or $(MARKS),oldest)'

# The tests of the four targets above, with fewer starts of pytest. Nothing else runs beside a test.
test-ci:
	$(MAKE) --jobs=2 .venv/frameworks fetch-servers
	$(MAKE) --jobs=3 lint fetch-collector compile-tests .venv/oldest/ready
	$(OFF_SLURM) -m 'not slow'
	$(ON_SLURM) -m 'not slow'
	$(MAKE) test-newest test-oldest

fetch-servers: .venv/base
	$(PREFETCH) servers

fetch-collector: .venv/dev
	$(PREFETCH) collector

# Or each worker would compile the tests, PyTorch and the frameworks for itself, all at the same time.
compile-tests: .venv/frameworks
	$(BIN)/pytest --collect-only --quiet --quiet --disable-warnings

test-all: lint .venv/frameworks
	$(OFF_SLURM)
	$(ON_SLURM)
	$(MAKE) test-newest test-oldest test-guest test-packages MARKS='not needs_root'

test-guest: .venv/dev
	$(BIN)/pytest --exitfirst tests/guest

test-packages: .venv/dev packages
	$(BIN)/pytest --exitfirst tests/packages

packages: .build/tools/ready
	rm -f dist/slurmrecover*.deb dist/slurmrecover*.rpm
	PATH="$(CURDIR)/.build/tools/bin:$$PATH" python packaging/build.py dist $(if $(RELEASE),--release $(RELEASE))

man: .venv/base
	$(BIN)/python packaging/man_pages.py dist/man

.build/tools/ready:
	@command -v micromamba >/dev/null || { echo "This needs micromamba on PATH; see docs/install.md." >&2; exit 1; }
	micromamba create --quiet --yes --override-channels --channel conda-forge --prefix $(CURDIR)/$(@D) \
		python rpm-tools binutils patchelf tar xz
	touch $@

# These two need no .venv, whose PyTorch may lack CUDA.
test-gpu:
	$(or $(PYTHON),python3) scripts/gpu_report.py $(if $(REPORT),--report $(REPORT))

gpu-wheels:
	$(or $(PYTHON),python3) scripts/gpu_report.py --wheels $(or $(FOR),3.12 x86_64)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/base: pyproject.toml
	sh scripts/make-venv.sh .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/slurmrecover sandbox prepare
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# DeepSpeed's build looks at PyTorch. The last two would bring a PyTorch for CUDA, and more that needs a GPU.
.venv/frameworks: .venv/dev
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,dev-frameworks]'
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-compile --no-build-isolation 'deepspeed~=0.20.4'
	$(BIN)/pip install --quiet --no-compile --no-deps torchtitan==0.2.2 megatron-core==0.16.1
	touch $@

.venv/oldest/ready: .venv/dev
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) lightning==2.4.0 transformers==5.3.0 \
		'tokenizers>=0.22,<=0.23.0' 'huggingface-hub>=1.3,<2' 'kernels<0.12' httpx httpcore
	touch $@

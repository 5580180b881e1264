PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo gpu-check performance test test-install test-integrations test-oldest test-targets lint typecheck

$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/python -P -m contrafuse.demo build/scene.png
	$(BIN)/contrafuse ask build/scene.png "Describe this image briefly." --method htdc \
		--processor do_image_splitting=false

# Tiny models gain nothing from threads, so each core gets a process. The slow files have few tests, so
# reordering would leave them to the end.
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-targets: $(VENV)/.installed
	$(BIN)/pytest tests/triton_kernels/every_target.py

# Ray and lmms-eval bring a hundred packages, so they go in a second environment that sees the first one's.
EXTRAS ?= $(VENV)-integrations
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
overlay = $(BIN)/python -m venv $(1) && $(BIN)/python $(SITE) > "$$($(1)/bin/python $(SITE))/base.pth"

$(EXTRAS)/.installed: $(VENV)/.installed
	$(call overlay,$(EXTRAS))
	$(EXTRAS)/bin/pip install --quiet --editable '.[ray,lmms-eval]'
	touch $@

# -P keeps the repository's root off sys.path.
test-integrations: $(EXTRAS)/.installed
	$(EXTRAS)/bin/python -P -m pytest tests/integrations

test-install: $(VENV)/.installed
	$(BIN)/pytest tests/install

# The oldest transformers that we support, laid over the newest, whose pytest plugins may then not import.
OLDEST := $(VENV)-oldest

$(OLDEST)/.installed: $(VENV)/.installed
	$(call overlay,$(OLDEST))
	$(OLDEST)/bin/pip install --quiet 'transformers==5.17.*' --editable .
	touch $@

test-oldest: $(OLDEST)/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(OLDEST)/bin/python -P -m pytest -p pytest_benchmark.plugin \
		tests/prompts tests/workers tests/engine/test_families.py tests/engine/test_contract.py

# make performance [INPUTS=folder] [ONLY=name,name]. Without INPUTS it only rewrites the tables from the JSON.
performance: $(VENV)/.installed
	$(BIN)/python -P -m contrafuse.bench.page docs/performance docs/performance.md README.md \
		$(if $(INPUTS),--inputs "$(INPUTS)") $(if $(ONLY),--only $(ONLY))

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(VENV)/.installed
	$(BIN)/mypy

# make gpu-check [PARTS="kernels llava"] [OUT=folder] [PYTHON=python3.12] [REHEARSE=1]
# Offline, in a Python that has the dependencies and pytest-benchmark. A part that fails does not stop the
# rest. REHEARSE=1 takes the same steps without CUDA, on the tiny shape and Triton's interpreter.
PARTS ?= $(GPU_PARTS)
OUT ?= build/gpu-check
GPU_PARTS := kernel-tests engine-tests kernels default llava int8 drafts qwen compiled batch memory
rehearsing = $(filter 1,$(REHEARSE))
gpu_python = HF_HUB_OFFLINE=1 TRITON_INTERPRET=$(if $(rehearsing),1,0) $(PYTHON) -P
gpu_tests = $(gpu_python) -m pytest -q -m "not weights" --junitxml="$(OUT)/$(1).xml"
gpu_latency = $(gpu_python) -m contrafuse.bench latency -o "$(OUT)/$(1).json" $(3) \
	$(if $(rehearsing),--shape tiny --new-tokens 2 --rounds 1,--shape $(2) --device cuda)
gpu_batch = $(call gpu_latency,batch-$(1),llava-1.5-7b,--backend $(1) --method tpcd --peer loop \
	--batch $(if $(rehearsing),2,32) --no-memory)
gpu_default = TRITON_CACHE_DIR="$$compiled" $(call gpu_latency,default-$(1),llava-1.5-7b,--method tpcd \
	--peer none --rounds 1 --no-memory) && grep -q '"$(if $(rehearsing),native,triton) backend' "$(OUT)/default-$(1).json"
both := --backend auto --backend torch
sweep = --rounds 2 --no-memory $(if $(rehearsing),--method plain --method tpcd)

part.kernel-tests = $(call gpu_tests,kernel-tests) tests/ops tests/triton_kernels
part.engine-tests = $(call gpu_tests,engine-tests) tests/engine tests/workers tests/runtime
part.kernels = $(gpu_python) -m contrafuse.bench kernels -o "$(OUT)/kernels.json" $(if $(rehearsing),--tiny)
# In the second run every kernel is compiled already, so its wrap_s is the self-check's own time.
part.default = compiled=$$(mktemp -d) && $(call gpu_default,cold) && $(call gpu_default,warm) && rm -r "$$compiled"
part.llava = $(call gpu_latency,llava,llava-1.5-7b,$(both) $(sweep) --peer generate --peer loop)
part.int8 = $(call gpu_latency,int8,llava-1.5-7b,--quantize int8 --method plain --method tpcd --peer none \
	--rounds 2 --no-memory)
# Random weights loop, so this shows what a pass with drafts costs beside llava's, and not how often they hit.
part.drafts = $(call gpu_latency,drafts,llava-1.5-7b,--draft-tokens 4 --method tpcd --peer none \
	--rounds 2 --no-memory)
part.qwen = $(call gpu_latency,qwen,qwen3-vl-8b,$(sweep) --peer loop)
part.compiled = $(call gpu_latency,compiled,llava-1.5-7b,--peer batched --peer compiled \
	--method tpcd --method vcd --method icd --no-memory)
part.batch = $(call gpu_batch,auto) && $(call gpu_batch,torch)
part.memory = $(call gpu_latency,memory,llava-1.5-7b,$(both) --peer generate --rounds 1 \
	--method plain --method tpcd --method vcd --method htdc --trigger-rate 20)

gpu-check:
	$(if $(filter-out $(GPU_PARTS),$(or $(PARTS),none)),$(error PARTS is "$(PARTS)"; choose from $(GPU_PARTS)))
	@$(if $(rehearsing),,$(gpu_python) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
		"gpu-check: torch finds no CUDA device; to try the steps on the CPU, pass REHEARSE=1")')
	$(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps --force-reinstall .
	@mkdir -p "$(OUT)"; failed=; $(foreach part,$(PARTS), \
		echo "== $(part)"; began=$$(date +%s); passed=true; \
		$(part.$(part)) || { passed=false; failed="$$failed $(part)"; }; \
		printf '{"part": "%s", "passed": %s, "rehearsal": %s, "seconds": %s}\n' $(part) $$passed \
			$(if $(rehearsing),true,false) $$(($$(date +%s) - began)) > "$(OUT)/$(part).status.json";) \
	test -z "$$failed" || { echo "gpu-check failed in:$$failed"; exit 1; }
	@echo "$(if $(rehearsing),The rehearsal (nothing ran on a GPU),gpu-check) passed: $(PARTS). See $(OUT)."

# Builds a checked copy of the package beside the ordinary one. Python is not built with ASan, so its runtime
# is preloaded, with libstdc++ for it to intercept exceptions, and Python's own leaks go unreported.
CHECKED := build/sanitize
.PHONY: sanitize
sanitize: $(VENV)/.installed
	mkdir -p $(CHECKED)
	CONTRAFUSE_SANITIZE=1 $(BIN)/python setup.py --quiet egg_info --egg-base $(CHECKED) \
		build --build-base $(CHECKED) --build-lib $(CHECKED)/lib
	test $(CHECKED)/lib/contrafuse/_cpu.abi3.so -nt $$(ls -t csrc/* | head -1)  # a failed build only warns
	PYTHONPATH=$(CURDIR)/$(CHECKED)/lib ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys tests/ops/test_decoder.py tests/ops/test_step.py tests/ops/test_native.py \
		tests/ops/test_native_invariance.py tests/ops/test_checksum.py \
		tests/workers/test_tower.py -k "test_native or test_tower or avx512 or avx2 or portable"

PYTHON ?= python3
BIN := .venv/bin

# With a driver, install the TensorRT and NVRTC that suit it: CUDA 13 needs R580.
# Without one, TensorRT-RTX can still build engines. pycuda builds only against a CUDA toolkit.
PYCUDA := $(shell command -v nvcc >/dev/null && echo ,gpu)
GPU := $(shell nvidia-smi --query-gpu=driver_version,name --format=csv,noheader --id=0 2>/dev/null | grep '^[0-9]')
DRIVER := $(firstword $(subst ., ,$(GPU)))
ifeq ($(DRIVER),)
EXTRAS ?= rtx
else
EXTRAS ?= $(if $(findstring RTX,$(GPU)),rtx,tensorrt)$(shell [ $(DRIVER) -ge 580 ] || echo -cu12)$(PYCUDA)
endif

.PHONY: setup demo test lint check-models bench

setup: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,$(EXTRAS)]'
	touch $@

# The demo needs no test tools, and without a GPU no TensorRT.
.venv/demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(GPU),[$(EXTRAS)])'
	touch $@

demo: .venv/demo
	$(BIN)/python -m examples.demo

test: setup
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/exporters: .venv/installed
	$(BIN)/pip install --quiet torch torchvision transformers onnxscript timm monai diffusers spandrel spandrel_extra_arches
	touch $@

check-models: .venv/exporters
	$(BIN)/python -m models.check

bench: .venv/exporters
	for name in kernels errors calls vocoder whole_models lengths filtered filtered_sites norm regions $(if $(PYCUDA),compilers) serving scale unseen repairs speech; do $(BIN)/python -m benchmarks.$$name || exit; done

#!/usr/bin/env bash
# The GPU-only tests, then the speed of gpt2-124m. Arguments go to step_speed.py.
# `make gpu` installs what it needs first; where seqjax is installed already, run this directly.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export JAX_PLATFORMS=cuda,cpu
"$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX finds no GPU.")'
"$python" -m pytest -q tests/gpu
"$python" benchmarks/step_speed.py gpt2-124m "$@"

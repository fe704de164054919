#!/usr/bin/env bash
# The GPU-only tests, then the speed of gpt2-124m. Arguments go to step_speed.py.
# With PEER, a Python that has torch and transformers, it is also set beside PyTorch.
# `make gpu` installs what it needs first; where seqjax is installed already, run this directly.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export JAX_PLATFORMS=cuda,cpu
"$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX finds no GPU.")'
"$python" -m pytest -q tests/gpu
"$python" benchmarks/step_speed.py gpt2-124m "$@"
if [[ -n ${PEER:-} ]]; then
  "$python" benchmarks/speed.py 124m decode --gpu --peer "$PEER" --ways "eager bfloat16" "compiled bfloat16"
fi

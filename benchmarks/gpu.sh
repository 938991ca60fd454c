#!/usr/bin/env bash
# Checks and times the GPU path, with both attention kernels. It needs no download, and goes on after a failure.
# Usage: benchmarks/gpu.sh [workload ...]
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
"$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu")' || { echo "JAX sees no GPU." >&2; exit 1; }
peer=$("$python" -c 'import torch, trl; assert torch.cuda.is_available()' 2>/dev/null && echo both || echo none)

status=0
"$python" -m pytest -m gpu tests/gpu || status=1
"$python" -m benchmarks.experts $([ "$peer" = none ] && echo --transformers) || status=1
"$python" -m benchmarks.decoding --rows 1 32 256 --tokens 256 || status=1
for workload in ${@:-uniform ragged long}; do
    "$python" -m benchmarks "$workload" --rounds 1 --steps 3 --trl none model.attention=cudnn || status=1
    # TRL's cache for `long` would not fit one card.
    [ "$workload" = long ] && trl=none || trl=$peer
    "$python" -m benchmarks "$workload" --rounds 1 --steps 3 --trl "$trl" || status=1
done
exit $status

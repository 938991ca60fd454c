#!/usr/bin/env bash
# Checks and times the GPU path in ten minutes at most. It needs no download, and goes on after a failure.
# Usage: benchmarks/gpu.sh [part ...], of: tests uniform ragged long. SECONDS_EACH gives each part another limit.
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
"$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu")' || { echo "JAX sees no GPU." >&2; exit 1; }
peer=$("$python" -c 'import torch, trl; assert torch.cuda.is_available()' 2>/dev/null && echo generate || echo none)
export PYTHONUNBUFFERED=1

parts=("$@")
[ $# = 0 ] && parts=(tests uniform ragged long)
status=0
for done in "${!parts[@]}"; do
    part=${parts[done]}
    # What a part leaves of its share of the time goes to the others.
    limit=${SECONDS_EACH:-$(((580 - SECONDS) / (${#parts[@]} - done)))}
    case $part in
        tests) command=(pytest -n 4 -m gpu tests/gpu) ;;
        # TRL's cache for `long` would not fit one card.
        long) command=(benchmarks long --rounds 1 --steps 2 --trl none) ;;
        *) command=(benchmarks "$part" --rounds 1 --steps 2 --trl "$peer") ;;
    esac
    preallocate=$([ "$part" = tests ] && echo false || echo true)
    XLA_PYTHON_CLIENT_PREALLOCATE=$preallocate timeout "$limit" "$python" -m "${command[@]}" ||
        { echo "$part failed, or ran past $limit s. Alone it has the whole time: benchmarks/gpu.sh $part" >&2; status=1; }
done
exit $status

"""The peak memory of converting a checkpoint of Qwen3-1.7B's shape through all three forms."""

import functools
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import in_own_process
from benchmarks.workloads import QWEN3_1_7B


def write_checkpoint(folder: Path) -> None:
    import numpy as np

    from benchmarks.workloads import write_weights
    from jaxrl.models.decoder import parameter_shapes
    from jaxrl.models.trainable import by_path, from_paths
    from jaxrl.weights.folders import write_json
    from jaxrl.weights.lazy import LazyTensor
    from jaxrl.weights.saved_model import SavedModel

    folder.mkdir()
    write_json(folder / "config.json", QWEN3_1_7B | {"tie_word_embeddings": True})
    shapes = by_path(parameter_shapes(SavedModel.open(folder, weights=False).spec))
    rng = np.random.default_rng(0)
    noise = {
        path: LazyTensor.computed(it.shape, functools.partial(rng.random, it.shape, np.float32))
        for path, it in shapes.items()
    }
    write_weights(folder, from_paths(noise), "bfloat16")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        in_own_process(write_checkpoint, source)
        size = sum(file.stat().st_size for file in source.iterdir())
        for number, form in enumerate(("orbax", "fastdeploy", "hf", "fastdeploy", "orbax", "hf")):
            target = Path(scratch) / f"{number}-{form}"
            start = time.perf_counter()
            command = [sys.executable, "-m", "jaxrl.convert", str(source), str(target), "--to", form]
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
            if status:
                sys.exit(f"{' '.join(command)} failed")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            seconds = time.perf_counter() - start
            print(
                f"{source.name} to {form}: {seconds:.0f} s, peak {peak / size:.0%} of {size / 1e9:.2f} GB",
                flush=True,
            )
            source = target


if __name__ == "__main__":
    main()

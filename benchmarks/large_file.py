"""The time to a job's first batch, and the memory that takes, with a million rows of 45 words."""

import argparse
import csv
import gzip
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import in_own_process

FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")
WORDS = ["how", "many", "apples", "does", "Janet", "sell", "each", "day", "if", "she", "has", "twice", "16", "$2.50"]


def make_rows(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for index in range(count):
        yield {"prompt": " ".join(rng.choices(WORDS, k=45)), "answer": str(index)}


def write_file(file: Path, count: int) -> None:
    rows = make_rows(count)
    if file.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
        return
    with gzip.open(file, "wt", 1) if file.suffix == ".gz" else file.open("w", newline="") as stream:
        if file.suffix == ".csv":
            writer = csv.DictWriter(stream, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif file.suffix == ".json":
            json.dump(list(rows), stream)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def first_batch(model: str, file: Path) -> tuple[float, int]:
    """Returns the seconds, imports included, and the process's peak memory in bytes."""
    start = time.perf_counter()
    from jaxrl.config.loading import load_config
    from jaxrl.job.job import Job

    config = load_config(model={"path": model}, data={"train": file})
    Job.open(config).stream.take(0, config.rollout.prompts)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is read")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_file(small := Path(scratch) / "small.jsonl", 100)
        seconds, floor = in_own_process(first_batch, arguments.model, small)
        print(f"100 rows: {seconds:.0f} s, peak {floor / 1e6:.0f} MB", flush=True)
        for ending in FORMATS:
            in_own_process(write_file, file := Path(scratch) / f"large.{ending}", arguments.rows)
            seconds, peak = in_own_process(first_batch, arguments.model, file)
            size = file.stat().st_size / 1e6
            print(f"{ending} of {size:.0f} MB: {seconds:.0f} s, {(peak - floor) / 1e6:.0f} MB more", flush=True)
            file.unlink()


if __name__ == "__main__":
    main()

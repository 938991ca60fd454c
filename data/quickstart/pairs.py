"""Turns the quick-start task into pairs: the right topic against a wrong one."""

import zlib

TOPICS = ("travel", "food", "banking", "cars")


def as_pair(row: dict) -> dict:
    wrong = [topic for topic in TOPICS if topic != row["answer"]]
    # By a checksum, so that a row is the same each time it is read.
    choice = zlib.crc32(row["prompt"][-1]["content"].encode()) % len(wrong)
    return {"chosen": row["answer"], "rejected": wrong[choice]}

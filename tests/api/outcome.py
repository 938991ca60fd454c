import tempfile

from tests import tiny


def outcome(trainer):
    """All that a run has to show, its timings aside."""
    with tempfile.TemporaryDirectory() as folder:
        weights = tiny.bits(tiny.read_tensors(trainer.save(folder)))
    return [{k: v for k, v in it.items() if not k.startswith(("time/", "speed/"))} for it in trainer.history], weights

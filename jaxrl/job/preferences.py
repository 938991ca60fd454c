"""Opens and checks what a job on pairs needs beyond any other."""

import logging
from collections.abc import Sequence

from jaxrl.config.sections import Config
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.pairs import PairEncoder, ScoredPairEncoder
from jaxrl.data.rows import Row
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.reward_models.padding import pad_id_of

logger = logging.getLogger(__name__)


def open_pair_encoder(config: Config, encoder: PromptEncoder, model: SavedModel) -> PairEncoder:
    if config.algorithm.trains_reward_model:
        return ScoredPairEncoder(encoder, pad_id=pad_id_of(model, encoder))
    return PairEncoder(encoder, config.rollout.stop_ids)


def check_pairs(rows: Sequence[Row], encoder: PairEncoder) -> None:
    """Refuses rows that are no pairs, and warns of those whose sides are equal, as some are in most public sets."""
    ties = []
    for row in rows:
        encoder.check(row)
        if row.columns["chosen"] == row.columns["rejected"]:
            ties.append(row.place)
    if ties:
        logger.warning(
            "In %d of %d pairs checked, chosen equals rejected, first in %s. They teach no preference, and count as "
            "ranked wrong.",
            len(ties),
            len(rows),
            ties[0],
        )


def warn_without_classifier(model: SavedModel) -> None:
    import transformers

    # Listing the names imports no model, and needs no PyTorch.
    if model.family.classifier not in dir(transformers):
        logger.warning(
            "transformers %s has no %s, so this reward model will work in jaxrl, but will not load there.",
            transformers.__version__,
            model.family.classifier,
        )

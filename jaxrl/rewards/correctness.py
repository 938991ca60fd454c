"""Picks the rewards that say whether an answer is right. Accuracy, pass@k and DAPO's dynamic sampling go by them."""

from collections.abc import Sequence

from jaxrl.rewards.config import RewardConfig

# The built-in rewards that compare an answer with the truth.
CHECKERS = ("exact_match", "math", "code", "reasoning_gym", "environment")


def correctness_rewards(rewards: Sequence[RewardConfig], chosen: str | None = None) -> list[RewardConfig]:
    """Returns the `chosen` reward, or else the checkers, or else the only one that could be one; or else none."""
    if named := [reward for reward in rewards if reward.label == chosen]:
        return named
    candidates = [reward for reward in rewards if reward.weight >= 0 and reward.name != "format"]
    if checkers := [reward for reward in candidates if reward.name in CHECKERS]:
        return checkers
    # A reward model ranks answers, and says nothing of whether the best is right.
    return candidates if len(candidates) == 1 and candidates[0].name != "reward_model" else []

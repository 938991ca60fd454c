"""Pins each of a run's Hub data sets to one commit."""

import logging

from jaxrl.config.sections import Config
from jaxrl.data.config import Source
from jaxrl.data.readers.hub import commit_of, is_commit
from jaxrl.data.readers.sources import is_on_hub

logger = logging.getLogger(__name__)


def has_hub_data(config: Config) -> bool:
    return any(is_on_hub(source.path) for source in _sources(config).values())


def with_data_commits(config: Config, before: Config | None = None) -> Config:
    """Sets each `revision` to a commit: the one in the run's stored config, `before`, or else today's."""
    earlier = _sources(before) if before else {}
    pinned = {key: _pinned(source, earlier.get(key), key) for key, source in _sources(config).items()}
    changes: dict[str, Source | tuple[Source, ...]] = {}
    for use in ("train", "eval"):
        sources = config.data.sources(use)
        pinned_sources = tuple(pinned[key] for key in sources)
        if pinned_sources != tuple(sources.values()):
            is_list = isinstance(getattr(config.data, use), tuple)
            changes[use] = pinned_sources if is_list else pinned_sources[0]
    revision = pinned["pretrain"].revision if "pretrain" in pinned else None
    data = config.data.model_copy(update=changes)
    pretrain = config.pretrain
    if revision:
        pretrain = pretrain.model_copy(update={"revision": revision})
    return config.model_copy(update={"data": data, "pretrain": pretrain})


def _sources(config: Config) -> dict[str, Source]:
    pretrain = {"pretrain": config.pretrain.source} if config.pretrain.data else {}
    return config.data.sources("train") | config.data.sources("eval") | pretrain


def _pinned(source: Source, earlier: Source | None, key: str) -> Source:
    if is_commit(source.revision) or not is_on_hub(source.path):
        return source
    if earlier is None or earlier.path != source.path:
        commit = commit_of(source.path, source.subset, source.revision, f"{key}: {source.path}")
    else:
        commit = earlier.revision
        if source.revision and commit:
            logger.warning(
                "%s stays at the commit %s, with which the run began. Only a commit replaces it.", key, commit
            )
    return source.model_copy(update={"revision": commit or source.revision})

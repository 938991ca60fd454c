"""Ranks texts in memory by Okapi BM25."""

import array
import collections
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

_K1 = 1.2
_B = 0.75
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class BM25Index:
    def __init__(self, texts: Iterable[str]):
        # For each word, pairs of a text's number and the word's count in it.
        postings: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("i"))
        lengths = []
        for number, words in enumerate(map(_words, texts)):
            lengths.append(len(words))
            for word, count in collections.Counter(words).items():
                postings[word].extend((number, count))
        self._postings = dict(postings)
        self._damping = _K1 * (1 - _B + _B * np.array(lengths) / (np.mean(lengths) or 1))

    def best(self, query: str, most: int) -> list[int]:
        """Returns the numbers of the texts that share a word with the query, best first; in a tie, the earlier."""
        scores = np.zeros(len(self._damping))
        for word in sorted(self._postings.keys() & _words(query)):
            numbers, counts = np.asarray(self._postings[word]).reshape(-1, 2).T
            idf = np.log1p((len(scores) - len(numbers) + 0.5) / (len(numbers) + 0.5))
            scores[numbers] += idf * counts * (_K1 + 1) / (counts + self._damping[numbers])
        matching = np.flatnonzero(scores)
        return matching[np.argsort(-scores[matching], kind="stable")[:most]].tolist()


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())

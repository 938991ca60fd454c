"""Two figures that describe a completion's text: how much it repeats itself, and how often it reflects."""

import re

_REFLECTIONS = ("let me think", "let me reconsider", "actually", "wait", "correction", "mistake", "wrong", "rethink")
_PATTERNS = {phrase: re.compile(r"\b{}\b".format(r"\s+".join(phrase.split())), re.I) for phrase in _REFLECTIONS}


def reflection_counts(text: str) -> dict[str, int]:
    return {phrase: len(pattern.findall(text)) for phrase, pattern in _PATTERNS.items()}


def repeat_score(text: str) -> float:
    """Returns the share of substrings that have occurred before."""
    return 1 - _distinct_substrings(text) / (len(text) * (len(text) + 1) // 2) if text else 0.0


def _distinct_substrings(text: str) -> int:
    """Builds a suffix automaton, in linear time. Each state stands for the strings longer than those of its link."""
    moves: list[dict[str, int]] = [{}]
    link = [-1]
    longest = [0]
    last = 0

    def add_state(its_moves: dict[str, int], its_link: int, its_longest: int) -> int:
        moves.append(its_moves)
        link.append(its_link)
        longest.append(its_longest)
        return len(moves) - 1

    for char in text:
        state = last
        last = add_state({}, 0, longest[last] + 1)
        while state >= 0 and char not in moves[state]:
            moves[state][char] = last
            state = link[state]
        if state < 0:
            continue
        link[last] = target = moves[state][char]
        if longest[target] > longest[state] + 1:
            link[last] = link[target] = add_state(dict(moves[target]), link[target], longest[state] + 1)
            while state >= 0 and moves[state].get(char) == target:
                moves[state][char] = link[last]
                state = link[state]
    return sum(longest[state] - longest[link[state]] for state in range(1, len(moves)))

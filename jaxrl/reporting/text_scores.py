"""Measures how much a completion's text repeats itself, and how often it reflects."""

import re

_REFLECTIONS = ("let me think", "let me reconsider", "actually", "wait", "correction", "mistake", "wrong", "rethink")
_PATTERNS = {phrase: re.compile(r"\b{}\b".format(r"\s+".join(phrase.split())), re.I) for phrase in _REFLECTIONS}


def reflection_counts(text: str) -> dict[str, int]:
    return {phrase: len(pattern.findall(text)) for phrase, pattern in _PATTERNS.items()}


def repeat_score(text: str) -> float:
    """Returns the share of substrings that have occurred before."""
    if not text:
        return 0.0
    substrings = len(text) * (len(text) + 1) // 2
    return 1 - _distinct_substrings(text) / substrings


def _distinct_substrings(text: str) -> int:
    """Counts distinct substrings with a suffix automaton, in linear time.

    Each state stands for the strings that are longer than those of its link.
    """
    transitions: list[dict[str, int]] = [{}]
    link = [-1]
    longest = [0]
    last = 0

    def add_state(new_transitions: dict[str, int], new_link: int, new_longest: int) -> int:
        transitions.append(new_transitions)
        link.append(new_link)
        longest.append(new_longest)
        return len(transitions) - 1

    for char in text:
        state = last
        last = add_state({}, 0, longest[last] + 1)
        while state >= 0 and char not in transitions[state]:
            transitions[state][char] = last
            state = link[state]
        if state < 0:
            continue
        target = transitions[state][char]
        link[last] = target
        if longest[target] > longest[state] + 1:
            clone = add_state(dict(transitions[target]), link[target], longest[state] + 1)
            link[last] = clone
            link[target] = clone
            while state >= 0 and transitions[state].get(char) == target:
                transitions[state][char] = clone
                state = link[state]
    return sum(longest[state] - longest[link[state]] for state in range(1, len(transitions)))

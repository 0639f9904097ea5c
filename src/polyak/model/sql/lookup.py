"""Finding a level's result in SQL.

DuckDB copies the key into every branch of a CASE, at up to megabytes of memory each, so long lists of numbers are
packed into text. A join would be cheaper still, but it may change the order of the rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from polyak.model.sql.syntax import case, is_among, is_number, real, text

_LONGEST_CASE = 32  # branches, which a database tries one after another
_SHORTEST_PACK, _LONGEST_PACK = 9, 512  # words, which it scans for each row
_UNEVEN = 0.75  # of the words, past which one part of a split would make the nesting deep


def search(key: str, results: Mapping[str, str]) -> str:
    """Find the result for some text, or NULL. A long list is split by single characters, which needs no collation."""
    packs = len(results) >= _SHORTEST_PACK and all(map(is_number, results.values()))
    longest = _LONGEST_PACK if packs else _LONGEST_CASE
    if len(results) > longest:
        at = max(range(max(map(len, results))), key=lambda k: len({word[k : k + 1] for word in results}))
        parts = _split(results, at, longest)
        if max(map(len, parts)) <= max(_UNEVEN * len(results), longest):
            mark = f"SUBSTR({key}, {at + 1}, 1)"
            return case((is_among(mark, {word[at : at + 1] for word in own}), search(key, own)) for own in parts)
    return _packed(key, results) if packs else case(((text(word), own) for word, own in results.items()), of=key)


def _split(results: Mapping[str, str], at: int, longest: int) -> list[dict[str, str]]:
    """Group the words by one of their characters, and merge the groups that are small."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for word, result in results.items():
        groups[word[at : at + 1]][word] = result
    parts: list[dict[str, str]] = []
    for own in sorted(groups.values(), key=len):
        if parts and len(parts[-1]) + len(own) <= longest:
            parts[-1] |= own
        else:
            parts.append(own)
    return parts


def _packed(key: str, results: Mapping[str, str]) -> str:
    """A word's place in one text is its number's place in another."""
    used = set().union(*results)
    marks = itertools.chain("[]{}<>", map(chr, itertools.count(ord("¡"))))
    opening, closing = itertools.islice((mark for mark in marks if mark not in used), 2)
    values = [result.strip("()") for result in results.values()]
    width = max(map(len, values))
    words = [f"{opening}{word}{closing}".ljust(width) for word in results]
    numbers = "".join(value.ljust(len(word)) for word, value in zip(words, values, strict=True))
    # A key with marks of its own must not match a run of several words.
    sought = f"{text(opening)} || REPLACE({key}, {text(opening)}, {text(2 * opening)}) || {text(closing)}"
    return real(f"SUBSTR({text(numbers)}, NULLIF(INSTR({text(''.join(words))}, {sought}), 0), {width})")

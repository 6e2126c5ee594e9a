"""Codes that nest: `01` holds `011`, `1.2` holds `1.2.10`, `31-33` holds `321`, `11-1000` holds `11-1010`."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise

from hierloss._taxonomies.words import bare_code, without_stem

Parents = Mapping[str, str | None]
Steps = dict[str, tuple[str, ...]]  # each code as the steps that lead to it
_PART = re.compile(r"[^-._/: ]+")
_RANGE = re.compile(r"([A-Z]?[0-9][0-9A-Z]*) ?[-–] ?([A-Z]?[0-9][0-9A-Z]*)")


def code_parents(cells: Iterable[str]) -> Parents:
    """The parent of each code: the longest that it extends, else a range around it, else a section above it.

    >>> code_parents(["C", "31-33", "321", "3211"])
    {'C': None, '31-33': 'C', '321': '31-33', '3211': '321'}
    """
    codes = list(dict.fromkeys(map(bare_code, filter(None, cells))))
    sections, ranges = _sections(codes), _ranges(codes)
    steps = _steps([code for code in codes if code not in ranges and code not in sections])
    parents = _by_prefix(steps)
    if nested_share(parents) < 0.3 and not ranges:
        parents = max(parents, _by_prefix(_unpadded(steps)), key=nested_share)
    if not all(re.fullmatch("[IVXL]+", code) for code in sections):  # II is not within I, but CA is within C
        parents |= _by_prefix({code: tuple(code) for code in sections})
    section, longest = None, max((len(low) for low, _ in ranges.values()), default=0)
    for code in codes:
        if code in sections:
            section = code
        elif (parent := parents.get(code)) is None:
            parents[code] = _range_around(code, ranges) or _shared_start(code, ranges, steps) or section
        elif len(parent) < longest and (around := _range_around(code, ranges)):
            parents[code] = around if len(parent) < len(ranges[around][0]) else parent
    return {code: parents.get(code) for code in codes}


def nested_share(parents: Parents) -> float:
    return sum(parent is not None for parent in parents.values()) / max(len(parents), 1)


def many_nest(parents: Parents) -> bool:
    """Whether enough codes extend another to mean something. In a short, sorted list, one is enough."""
    is_short = len(parents) < 30 and list(parents) == sorted(parents)
    return nested_share(parents) >= 0.3 or (is_short and any(parents.values()))


def nest_by_design(parents: Parents) -> bool:
    """Whether these are nested codes, and not arbitrary ids of which some happen to extend others."""
    parents = dict(zip(without_stem(parents), parents.values(), strict=True))
    tops = Counter(len(code) for code, parent in parents.items() if parent is None and code.isdecimal())
    if not tops or not all(code.isdecimal() for code, parent in parents.items() if parent):
        return True
    below = {len(code) for code, parent in parents.items() if parent}
    if len(below | tops.keys()) == 1:  # filled with zeros
        return nested_share(parents) >= 0.5
    return 4 * sum(tops[size] for size in below) <= tops.total()


def orphans(parents: Parents) -> list[str]:
    """The codes without a parent though others of their form have one; none if they are only a few."""
    padded = len(set(map(len, parents))) == 1
    bare = {code: re.sub("-[0-9]$", "", code).rstrip("0-.") if padded else code for code in parents}
    forms = {code: re.sub("[A-WYZ]", "A", re.sub("[0-9]", "9", bare[code])) for code in parents}
    uses = Counter((forms[code], parent is None) for code, parent in parents.items())
    tops = [code for code, parent in parents.items() if parent is None]
    found = [code for code in tops if 2 * uses[forms[code], False] > uses[forms[code], True]]
    return found if len(found) >= max(5, len(parents) / 50) else []


def lost_zeros(codes: list[str]) -> list[str]:
    """The codes that lost a leading zero: with it, the list would be in order."""
    end = max((at for at, code in enumerate(codes) if code.startswith("0")), default=0)
    falls = [at for at, (a, b) in enumerate(pairwise(codes), 1) if a > b]
    if not end and len(falls) == 1 and all(map(str.isdigit, codes)):  # all of them did
        short, rest = ({len(code) for code in part} for part in (codes[: falls[0]], codes[falls[0] :]))
        end = falls[0] if len(short) > 1 and {length + 1 for length in short} == rest else 0
    numbered = [code for code in codes[:end] if code[0].isdigit()]
    restored = [code if code.startswith("0") else f"0{code}" for code in numbered]
    return [code for code in numbered if not code.startswith("0")] if restored == sorted(restored) else []


def _sections(codes: list[str]) -> set[str]:
    """The lettered codes, if the first code is one and the numbered codes after each do not extend it."""
    heads = [(a, b) for a, b in pairwise(codes) if a.isalpha() and not b.isalpha()]
    opening = next((at for at, code in enumerate(codes) if not code.isalpha()), 0)
    if 0 < opening <= 3 and 2 * sum(not b.startswith(a) for a, b in heads) > len(heads):
        return set(filter(str.isalpha, codes))
    return set()


def _ranges(codes: list[str]) -> dict[str, tuple[str, str]]:
    """The codes such as `31-33` and `A00-A09`, unless the dash only joins a code to its parent's."""
    matches = filter(None, map(_RANGE.fullmatch, codes))
    ranges = {match[0]: (match[1], match[2]) for match in matches if len(match[1]) == len(match[2])}
    known = set(codes)
    joins = any(
        low > high or (low.isdigit() and low in known) or "XX" in high for low, high in ranges.values()
    )
    return {} if joins or len(ranges) == len(codes) else ranges


def _range_around(code: str, ranges: dict[str, tuple[str, str]]) -> str | None:
    """The innermost range that holds a code, or another range."""
    first, last = own = ranges.get(code, (code, code))
    around = [
        other
        for other, (low, high) in ranges.items()
        if low <= first and last[: len(high)] <= high and (code not in ranges or own != (low, high))
    ]
    innermost = sorted(around, key=lambda other: ranges[other][1])
    return max(innermost, key=lambda other: ranges[other][0], default=None)


def _shared_start(code: str, ranges: dict[str, tuple[str, str]], known: Container[str]) -> str | None:
    """The longest code that both ends of a range extend, as `311-312` does `31`."""
    low, high = ranges.get(code, ("", ""))
    starts = (low[:end] for end in range(len(low) - 1, 0, -1))
    return next((start for start in starts if high.startswith(start) and start in known), None)


def _steps(codes: list[str]) -> Steps:
    """Each code in steps: whole numbers for `1.9` and `1.10`, characters for `01.1`. Check digits go."""
    has_check_digit = all(re.fullmatch(r"[0-9]{5,}-[0-9]", code) for code in codes)
    parts = {code: tuple(_PART.findall(code[:-2] if has_check_digit else code)) for code in codes}
    known = set(parts.values())
    widths = {len(split[0]) for split in known if len(split) > 1}
    tens = {split[:-1] for split in known if len(split) > 1 and re.fullmatch("[1-9][0-9]", split[-1])}
    counting = sum({(*above, "9"), (*above, "10")} <= known for above in tens)
    uneven = 1 in widths or any(width + 1 in widths for width in widths)  # so that 10 is not within 1
    zero_led = any(len(x[-1]) > 1 and x[-1][0] == "0" and (*x[:-1], "0") in known for x in known if x[1:])
    # 1.11 and 1.12 are within 1.1 if the numbers do not count up to them.
    uncounted = {above for above in tens if known.isdisjoint([(*above, "9"), (*above, "10")])}
    extending = sum(x[:-1] in uncounted and len(x[-1]) == 2 and (*x[:-1], x[-1][0]) in known for x in known)
    few_tens = uneven and len(tens) < 3 and extending < 2
    as_numbers = not zero_led and (counting > 0.8 * len(tens) > 0 or few_tens)

    def steps(split: tuple[str, ...]) -> Sequence[str]:
        first = re.findall(r"[0-9]+|.", split[0]) if uneven or as_numbers else split[0]
        return [*first, *(split[1:] if as_numbers else "".join(split[1:]))]

    return {code: tuple(steps(split)) if split else () for code, split in parts.items()}


def _unpadded(steps: Steps) -> Steps:
    """The steps without the zeros or the x's that fill codes to one width: in pairs, where that fits."""

    def stripped(size: int, least: int) -> Steps:
        bare = {}
        for code, kept in steps.items():
            fill = code[-1] if code[-1] in "xX" else "" if lettered else "0"
            while len(kept) > least and not "".join(kept[-size:]).strip(fill):
                kept = kept[:-size]
            bare[code] = kept
        return bare

    lettered = any(code.lower().endswith("xx") for code in steps)
    if all(code.isdigit() and len(code) in (6, 8, 10) for code in steps):
        known = set((pairs := stripped(2, 2)).values())
        if sum(len(kept) == 2 or kept[:-2] in known for kept in known) > 0.98 * len(known):
            return pairs
    # The top codes have one width, so that 30000000 holds 30100000 but not 31000000.
    bare = stripped(1, 1)
    tops = Counter(len(bare[code]) for code, parent in _by_prefix(bare).items() if parent is None)
    marked = [len(code.split("-")[0]) for code in steps if re.search("-..", code)]
    common = [width for width, uses in tops.items() if 4 * uses >= tops.total()]
    return stripped(1, min(marked, default=max(common, default=1)))


def _by_prefix(steps: Steps) -> dict[str, str | None]:
    """Each code's parent: the code with the most steps that its own steps start with."""
    owners = {own: code for code, own in sorted(steps.items())}
    return {
        code: next((owners[own[:end]] for end in range(len(own) - 1, 0, -1) if own[:end] in owners), None)
        for code, own in steps.items()
    }

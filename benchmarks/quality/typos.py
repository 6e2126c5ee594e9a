"""The typos that the benchmark tests on. The code is apart from what hierloss trains with."""

import random
import re


def with_typos(texts: list[str]) -> list[str]:
    """In each text, a letter of one word of four or more is dropped, doubled, or swapped with the next."""
    chance = random.Random(0)

    def with_typo(text: str) -> str:
        if not (words := list(re.finditer(r"[^\W\d_]{4,}", text))):
            return text
        word = chance.choice(words)
        at = chance.randrange(word.start(), word.end() - 1)
        a, b = text[at : at + 2]
        return text[:at] + chance.choice([b, a + a + b, b + a]) + text[at + 2 :]

    return [with_typo(text) for text in texts]

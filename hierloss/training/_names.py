"""The words in a label's name, to serve as a training text."""

import re
import unicodedata

from hierloss._core.hierarchy import Hierarchy

_CODE = re.compile(r"^[A-Z]{0,2}\d[\d.-]*\s|\.\d+$")  # as in `11-1011 Chief Executives` and `dog.02084071`
_LOOSE = re.compile(r"(?<![^ ])[-']+|[-']+(?![^ ,])|--+")  # hyphens and apostrophes that join no letters


def name_as_text(tree: Hierarchy, node: int) -> str:
    """A node's name without its code and punctuation; empty if it holds no word."""
    name = tree.names[node]
    if tree.codes and name == tree.codes[node]:
        return ""
    kept = (c if c in "-'," or unicodedata.category(c)[0] in "LMN" else " " for c in _CODE.sub("", name))
    text = " ".join(_LOOSE.sub(" ", "".join(kept)).split()).replace(" ,", "")
    return text if re.search(r"[^\W\d]\D*[^\W\d]|[^\x00-\u2e7f]", text) else ""

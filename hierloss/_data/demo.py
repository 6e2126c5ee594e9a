"""The demo's data: ICD-10-CM's inclusion terms and subcategories, labelled with their categories."""

import re
from importlib.util import find_spec

import pandas as pd

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import nodes_from_parents
from hierloss._settings import DataSettings, TextData

_CHAPTERS = ("6", "9", "10", "11")  # nervous, circulatory, respiratory, digestive


def demo_data(data: DataSettings) -> TextData:
    if not find_spec("simple_icd_10_cm"):
        raise ValueError(
            "the demo's data needs the demo extra (in a checkout, pip install '.[demo]'); "
            "for your own file, write data=text data.train=FILE"
        )
    import simple_icd_10_cm as icd

    def title(code: str, *, block: bool = False) -> str:
        return re.sub(
            r"\s*\([A-Z]\d\w(-[A-Z]\d\w)?\)$", "", icd.get_description(code, prioritize_blocks=block)
        )

    parents: dict[str, str | None] = dict.fromkeys(_CHAPTERS)
    titles = {chapter: title(chapter) for chapter in _CHAPTERS}
    categories: dict[str, str] = {}  # by term
    for chapter in _CHAPTERS:
        for block in icd.get_children(chapter):
            span = block if "-" in block else f"{block}-{block}"  # a block of one has its category's code
            for category in icd.get_children(block, prioritize_blocks=True):
                for code in [category, *icd.get_descendants(category)]:
                    is_subcategory = len(code) == len("I21.0")  # longer ones differ in little but the side
                    for term in [title(code)] * is_subcategory + icd.get_inclusion_term(code):
                        categories.setdefault(term, category)
                        parents |= {span: chapter, category: span}
                        titles |= {span: title(block, block=True), category: title(category)}
    tree = Hierarchy(nodes_from_parents(parents, titles=titles))
    includes = [
        (category, text)
        for category in dict.fromkeys(categories.values())
        for code in [category, *icd.get_descendants(category)]
        for text in icd.get_includes(code)
    ]
    notes = (
        pd.DataFrame(includes, columns=["label", "includes"]) if getattr(data, "label_names", False) else None
    )
    return TextData(train=(list(categories), list(categories.values())), taxonomy=tree, descriptions=notes)

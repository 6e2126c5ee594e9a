"""Experiments on office text that go through `hierloss.fit` as a user would."""

import time
from pathlib import Path

import pandas as pd

import hierloss
from benchmarks.quality.scoring import Figures, figures_of
from hierloss._data.labels import name_as_text
from hierloss.encoders import TextEncoder
from hierloss.io import read_hierarchy

ENCODERS = {  # with the options that each is meant to have
    "sentence-transformers/all-MiniLM-L6-v2": {},
    "ibm-granite/granite-embedding-107m-multilingual": {},
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": {},
    "intfloat/e5-small-v2": {"prompt": "query: "},
    "sentence-transformers/all-mpnet-base-v2": {},
}


def encoder(folder: Path, name: str) -> Figures:
    """Frozen, on 2,500 training rows and without typos. It is a choice, so it scores the validation rows."""
    train, val = (pd.read_csv(folder / f"{split}.csv.gz") for split in ("train", "val"))
    options = {"name": name, "freeze": True, "typos": 0, **ENCODERS[name]}
    train, taxonomy = train.sample(2500, random_state=0), folder / "taxonomy.txt"
    model = hierloss.fit(train, val, val, taxonomy=taxonomy, encoder_options=options, folds=0, verbose=False)
    start = time.process_time()
    model.predict(val[:300])
    return model.metrics | {"rows per second": 300 / (time.process_time() - start)}


def taxonomy_alone(folder: Path) -> dict[str, Figures]:
    """On up to 5,000 test rows."""
    test, tree = pd.read_csv(folder / "test.csv.gz"), read_hierarchy(folder / "taxonomy.txt")
    test = test.sample(min(len(test), 5000), random_state=0)
    target, bare = tree.encode(test.label), TextEncoder(words=0)
    titles = bare.embed([name_as_text(tree, leaf) for leaf in tree.leaves.tolist()])
    nearest = tree.leaves[(bare.embed(list(test.text)) @ titles.T).argmax(1)]
    found = {"the nearest title by cosine": figures_of(tree, target, nearest, None)}
    for descriptions in (None, *folder.glob("descriptions.csv")):
        metrics = hierloss.fit(test=test, taxonomy=tree, descriptions=descriptions, verbose=False).metrics
        name = "hierloss, with descriptions" if descriptions else "hierloss, from the titles"
        found[name] = {key: metrics[f"test/{key}"] for key in ("tree_distance", "accuracy")}
    return found

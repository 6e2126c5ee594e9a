"""A model folder's README.md, in the form of a model card on the Hugging Face Hub."""

import json

from hierloss._classifier.decider import Decider
from hierloss._classifier.tasks import score_table
from hierloss._data.columns import Columns
from hierloss.encoders import Encoder
from hierloss.encoders._own import encoder_kind
from hierloss.methods._keys import method_key


def model_card(
    encoder: Encoder, decider: Decider, columns: Columns, metrics: dict[str, float], rows: int
) -> str:
    """What the model does, how well, and what its files reveal. Users' own words appear only as code."""
    tree, kind, method = decider.method.tree, encoder_kind(encoder), method_key(decider.method)
    base = encoder.built_with().get("name") if kind == "text" else None
    header = {"library_name": "hierloss", "tags": ["hierloss", "hierarchical-classification"]}
    header |= {"pipeline_tag": "text-classification"} if columns.kind == "text" else {}
    header |= {"base_model": base} if base else {}
    own = "".join(f", {part}=…" for part, key in (("encoder", kind), ("method", method)) if key == "own")
    names = (columns.inputs or [])[:20] + columns.others
    answer = "a set of labels in a graph" if columns.sets else "one label in a tree"
    made_of = f"the encoder `{kind}`" if columns.sets else f"the encoder `{kind}` and the method `{method}`"
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        "# A hierloss classifier",
        f"It gives each row {answer} of {len(tree) - 1:,} nodes and {tree.height} levels. It has "
        f"{made_of}, and was trained on {rows:,} distinct inputs.",
        _code(f'model = hierloss.Classifier.from_pretrained("NAME OR FOLDER"{own})', "model.predict(table)"),
        *(["The table needs these columns:", _code(ascii(names))] if names else []),
        "## Figures",
        *_figures(metrics),
        "## What these files reveal",
        "They hold no row's text. Before you publish a model of private rows, know that they do hold:",
        "\n".join(f"- {fact}." for fact in _revealed(encoder, decider, columns)),
    ]
    return "\n\n".join(parts) + "\n"


def _figures(metrics: dict[str, float]) -> list[str]:
    for split, title in (("test", "test rows"), ("held_out", "validation rows")):
        scores = {key.partition("/")[2]: x for key, x in metrics.items() if key.startswith(f"{split}/")}
        if scores:
            table = _code(*score_table(title, scores).splitlines())
            return ["These are from the run that trained it, and hold for rows like that run's.", table]
    return ["It has none: no run scored it on labelled rows."]


def _revealed(encoder: Encoder, decider: Decider, columns: Columns) -> list[str]:
    facts = {
        "the names and codes of all labels, the names of the columns, and any listed non-answers": True,
        "a hash of each input in the training files, so someone who guesses an input can test for it": True,
        "the label of each such text, how many rows had it, and the same for any rulings": decider.archive,
        "hashes of the training texts' commonest words and n-grams, which can be tested in the same way": (
            encoder_kind(encoder) != "own" and encoder.built_with().get("spelling")
        ),
        "for each label, hashes of the n-grams that mark its rows; with one row, most of that row's": (
            encoder.holds_means()
        ),
        "how common each of the tokenizer's tokens is in the training texts": encoder_kind(encoder) == "text",
        "hashes of the categories that two rows share": columns.categories,
        "statistics of each numeric column, which can be values of single rows": (
            columns.numbers or columns.kind == "numbers"
        ),
        "how often each node is a label itself, and counts of right and wrong answers": columns.sets,
        "each validation row's likeliest nodes and true branch, without its input": not columns.sets,
        "weights that were fitted to the rows, and can leak them as any trained model's can": True,
    }
    return [fact for fact, applies in facts.items() if applies]


def _code(*lines: str) -> str:
    return "\n".join(f"    {line}" for line in lines)

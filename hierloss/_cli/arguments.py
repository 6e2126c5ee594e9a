"""The commands and their flags."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path

_TRAIN_EXAMPLES = """examples:
  hierloss train                                        the demo
  hierloss train data=text data.train=rows.csv data.taxonomy=codes.xlsx output_dir=run
  hierloss train data=text data.train=rows.csv 'data.text=[name,description]' data.label=code
  hierloss train data=text data.train=rows.csv encoder.freeze=true method=softmax seed=1
  hierloss train data=features data.train=rows.svm data.taxonomy=edges.txt encoder=mlp
  hierloss train -m data=text data.train=rows.csv method=cascade,softmax seed=0,1 logger=csv"""
_COMPARE_EXAMPLES = """examples:
  hierloss compare data=text data.train=rows.csv
  hierloss compare data=features data.train=rows.csv 'methods=[cascade,hsvm_margin]' seeds=5"""


def parse(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser(
        prog="hierloss", description="Classify into a tree of labels.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, examples: str | None = None) -> ArgumentParser:
        style = RawDescriptionHelpFormatter
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=style,
            allow_abbrev=False,
        )

    train = command("train", "train a model, test it and save it", _TRAIN_EXAMPLES)
    _add_hydra_flags(train)
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over values, as in seed=0,1")
    compare = command("compare", "train several methods on one data set and compare them", _COMPARE_EXAMPLES)
    _add_hydra_flags(compare)
    compare.set_defaults(multirun=False)

    predict = command("predict", "code the rows of a file")
    _add_coding_flags(predict)
    _add_output_flags(predict, required=True)
    predict.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")

    evaluate = command("evaluate", "score a model on a labelled file")
    _add_coding_flags(evaluate)
    evaluate.add_argument(
        "--label", action="append", metavar="COLUMN", help="label column, once for each level"
    )
    evaluate.add_argument("--labels-file", type=_path, metavar="FILE", help="the labels of a .npy file")
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")

    taxonomy = command("taxonomy", "show how a taxonomy file is read")
    taxonomy.add_argument("file", type=_path)
    _add_text_flags(taxonomy)
    _add_taxonomy_flags(taxonomy)

    check = command("check", "find the rows of a labelled table that training cannot use")
    check.add_argument("file", type=_path, help="a table")
    check.add_argument("--taxonomy", type=_path, metavar="FILE", help="what the labels must be in")
    check.add_argument("--text", action="append", metavar="COLUMN", help="text column; repeat to join")
    check.add_argument("--label", action="append", metavar="COLUMN", help="label column, once for each level")
    _add_output_flags(check, required=False)
    _add_text_flags(check)
    _add_taxonomy_flags(check)

    export = command("export", "write a model as ONNX")
    export.add_argument("model", type=_path, help="a model folder")
    export.add_argument("-o", "--output", type=_path, required=True, help="the .onnx file")

    arguments, rest = parser.parse_known_args(argv)  # the rest: any overrides that come after a flag
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    return arguments


def _add_hydra_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add("--show-config", action="store_true", help="check and print every setting, and stop")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    add("-p", "--package", help="with --cfg, only this part of it")
    add("--resolve", action="store_true", help="with --cfg, resolve its interpolations")
    add("-cd", "--config-dir", type=_path, metavar="FOLDER", help="a folder of your own configs")
    add("-cn", "--config-name", metavar="NAME", help="a primary config in that folder")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("-i", "--info", nargs="?", const="all", choices=topics, help="print Hydra's information and stop")


def _add_coding_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_path, help="a model folder, such as run/model")
    add("file", type=_path, help="a table; for a model of features also .npy or svmlight")
    add(
        "--text", action="append", metavar="COLUMN", help="text column, if not as in training; repeat to join"
    )
    add(
        "--precision", type=float, metavar="P", help="back answers off until this share is correct, e.g. 0.95"
    )
    add(
        "--confidence-level",
        type=float,
        default=0.9,
        metavar="C",
        help="how sure that promise is (default 0.9)",
    )
    add("--min-level", type=int, default=1, metavar="N", help="flag shallower answers for review")
    add("--leaves-only", action="store_true", help="flag answers that are not leaves for review")
    add("--device", choices=["cpu", "cuda", "mps"], help="default: a CUDA GPU if there is one")
    _add_text_flags(parser)


def _add_text_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="that of the file, such as cp1250, if the guess is wrong")
    parser.add_argument("--quoting", metavar="HOW", help="of its cells: double, spaced, backslash or none")


def _add_output_flags(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add("-o", "--output", type=_path, required=required, help="a .csv, .parquet or .xlsx file")
    add("--prefix", default="", help="put this before the names of the new columns")
    add("--bom", action="store_true", help="start CSV with the mark by which Excel knows UTF-8")
    add("--keep-formulas", action="store_true", help="do not guard CSV cells that a spreadsheet would run")


def _add_taxonomy_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("how to read the taxonomy, where the guess is wrong").add_argument
    add("--format", help="text, json, xml, turtle, rdfxml, jsonld, obo, claml or newick")
    add("--language", help="that of the titles, such as fr")
    add("--sheet", help="the sheet of a workbook")
    add("--delimiter", metavar="MARK", help="the character between cells, or tab or none")
    add("--split", metavar="HOW", help="how to cut a line: code, spaces, arrows, colon, outline or none")
    add("--header", type=int, metavar="LINE", help="the line of the header, or 0 for none")
    add("--skip", nargs="+", metavar="LINE", help="lines to leave out, such as 3 10-12")
    add("--kind", help="how the nodes nest: paths, levels, edges, parents or codes")
    for role in ("code", "title", "parent", "level"):
        add(f"--{role}", metavar="COLUMN", help=f"the column of {role}s, by its header or its number")
    add("--columns", nargs="+", metavar="COLUMN", help="the only columns to read; levels from the top down")
    add("--sep", help="what separates the names in a path")
    add("--keep-parent", metavar="WHICH", help="of several parents, keep the first or the last")
    add("--no-lengths", dest="lengths", action="store_false", help="count every edge as 1")


def _path(text: str) -> Path:
    return Path(text).expanduser()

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
    predict.add_argument("-o", "--output", type=_path, required=True, help="a .csv, .parquet or .xlsx file")
    predict.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    predict.add_argument("--prefix", default="", help="put this before the names of the new columns")

    evaluate = command("evaluate", "score a model on a labelled file")
    _add_coding_flags(evaluate)
    evaluate.add_argument(
        "--label", action="append", metavar="COLUMN", help="label column, once for each level"
    )
    evaluate.add_argument("--labels-file", type=_path, metavar="FILE", help="the labels of a .npy file")
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")

    taxonomy = command("taxonomy", "show how a taxonomy file is read")
    taxonomy.add_argument("file", type=_path)
    taxonomy.add_argument("--kind", help="the kind of file, where that is ambiguous")
    taxonomy.add_argument(
        "--keep-parent", metavar="WHICH", help="of several parents, keep the first or the last"
    )
    taxonomy.add_argument("--sep", help="what separates the names in a path")
    taxonomy.add_argument("--columns", nargs="+", metavar="NAME", help="the only columns to read")
    taxonomy.add_argument("--sheet", help="the sheet of a workbook")
    taxonomy.add_argument("--no-lengths", dest="lengths", action="store_false", help="count every edge as 1")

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


def _path(text: str) -> Path:
    return Path(text).expanduser()

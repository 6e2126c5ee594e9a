"""The `hierloss` command: its arguments in, its errors out. Nothing heavy is imported before it is needed."""

import io
import os
import signal
import sys
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hierloss._settings import AUDIT_ROWS, REQUEST_BYTES, REQUEST_ROWS, REQUEST_SECONDS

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
_CHECK_EXAMPLES = """examples:
  hierloss check archive.xlsx --taxonomy naics.xlsx -o problems.xlsx
  hierloss check archive.xlsx --taxonomy naics.xlsx -o problems.xlsx --suspects
  hierloss check archive.xlsx -o problems.xlsx encoder=spelling         any setting implies --suspects"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Bad input gives one message and status 1; HIERLOSS_TRACEBACK=1 shows where it arose."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' texts need not fit the terminal's encoding
    # Leaving through an exception lets half-written files be removed. Lightning alone would exit with 0.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    plain, warnings.formatwarning = warnings.formatwarning, _as_one_line
    try:
        from hierloss._cli import commands

        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would report it on exit
    except (ValueError, OSError) as error:
        if os.environ.get("HIERLOSS_TRACEBACK"):
            raise
        print(f"hierloss: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
        warnings.formatwarning = plain
    return 0


def _as_one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"hierloss: warning: {message}\n"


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
    predict.add_argument("--reason", action="store_true", help="add why a row is flagged, or what decided it")
    predict.add_argument("--summary", type=_path, metavar="PAGE", help="write an .html page about the rows")
    predict.add_argument(
        "--audit", type=_path, metavar="WORKBOOK", help="put its measured precision on that page"
    )

    review = command("review", "write a workbook of the flagged rows, and an audit sample, for coders")
    _add_coding_flags(review)
    add = review.add_argument
    add("-o", "--output", type=_path, required=True, help="the .xlsx file")
    add("--examples", type=_path, metavar="FILE", help="coded rows, of which the most similar are shown")
    add("--columns", nargs="+", metavar="COLUMN", help="the file's columns that the coders see (default all)")
    add("--audit", type=int, default=AUDIT_ROWS, metavar="N", help="random rows to add (default %(default)s)")
    add("--seed", type=int, default=0, help="picks those rows")
    add("--overwrite", action="store_true", help="replace an earlier workbook, and any codes in it")

    merge = command("merge", "put the coders' work back into the month's file")
    add = merge.add_argument
    add("file", type=_path, help="what `predict` wrote")
    add("workbook", type=_path, help="what `review` wrote for the same rows, filled in")
    _add_output_flags(merge, required=True)

    evaluate = command("evaluate", "score a model on a labelled file")
    _add_coding_flags(evaluate)
    _add_label_flags(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")

    calibrate = command("calibrate", "renew the confidences and the promise of precision from audited rows")
    _add_row_flags(calibrate)
    _add_label_flags(calibrate)
    calibrate.add_argument("-o", "--output", type=_path, required=True, help="the new model folder")
    calibrate.add_argument("--overwrite", action="store_true", help="replace another model that is there")

    serve = command("serve", "answer POST /predict over HTTP")
    _add_model_flags(serve)
    add = serve.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    add("--port", type=int, default=8000, help="default %(default)s")
    add("--max-rows", type=int, default=REQUEST_ROWS, metavar="N", help="in a request (default %(default)s)")
    add(
        "--max-bytes", type=int, default=REQUEST_BYTES, metavar="N", help="of a request (default %(default)s)"
    )
    add(
        "--max-seconds",
        type=int,
        default=REQUEST_SECONDS,
        metavar="N",
        help="to upload one (default %(default)s)",
    )

    taxonomy = command("taxonomy", "show how a taxonomy file is read")
    taxonomy.add_argument("file", type=_path)
    _add_text_flags(taxonomy)
    _add_taxonomy_flags(taxonomy)

    check = command(
        "check", "find an archive's unusable rows, and its labels that are likely wrong", _CHECK_EXAMPLES
    )
    check.add_argument("file", type=_path, help="a table")
    check.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="settings of the model for --suspects"
    )
    check.add_argument(
        "--suspects", action="store_true", help="train a frozen model, and rank the labels it doubts"
    )
    check.add_argument("--taxonomy", type=_path, metavar="FILE", help="what the labels must be in")
    check.add_argument("--text", action="append", metavar="COLUMN", help="text column; repeat to join")
    check.add_argument("--label", action="append", metavar="COLUMN", help="label column, once for each level")
    check.add_argument("--label-sep", metavar="MARK", help="what parts the labels of a row that has several")
    check.add_argument("--graph", action="store_true", help="the taxonomy's nodes may have several parents")
    _add_output_flags(check, required=False)
    _add_text_flags(check)
    _add_taxonomy_flags(check)

    export = command("export", "write a model as ONNX")
    export.add_argument("model", type=_path, help="a model folder")
    export.add_argument("-o", "--output", type=_path, required=True, help="the .onnx file")
    export.add_argument("--overwrite", action="store_true", help="replace a file that is no earlier export")
    export.add_argument("--top-k", type=int, default=0, metavar="K", help="also give the K likeliest labels")

    arguments, rest = parser.parse_known_args(argv)  # the rest: any overrides that come after a flag
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    return arguments


def _add_hydra_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    add("-p", "--package", help="with --cfg, only this part of it")
    add("--resolve", action="store_true", help="with --cfg, resolve its interpolations")
    add("-cd", "--config-dir", type=_path, metavar="FOLDER", help="a folder of your own configs")
    add("-cn", "--config-name", metavar="NAME", help="a primary config in that folder")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("-i", "--info", nargs="?", const="all", choices=topics, help="print Hydra's information and stop")


def _add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=_path, help="a model folder, such as run/model")
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "mps"], help="default: a CUDA GPU if there is one"
    )


def _add_row_flags(parser: ArgumentParser) -> None:
    _add_model_flags(parser)
    add = parser.add_argument
    add("file", type=_path, help="a table; for a model of features also .npy or svmlight")
    add(
        "--text", action="append", metavar="COLUMN", help="text column, if not as in training; repeat to join"
    )
    add("--within", metavar="COLUMN", help="keep each answer at or under the node that this column names")
    _add_text_flags(parser)


def _add_label_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--label", action="append", metavar="COLUMN", help="label column, once for each level"
    )
    parser.add_argument("--labels-file", type=_path, metavar="FILE", help="the labels of a .npy file")


def _add_coding_flags(parser: ArgumentParser) -> None:
    _add_row_flags(parser)
    add = parser.add_argument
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
    add(
        "--non-answer",
        dest="non_answers",
        action="append",
        default=[],
        metavar="TEXT",
        help="flag this text; repeat it",
    )


def _add_text_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="that of the file, such as cp1250, if the guess is wrong")
    parser.add_argument("--quoting", metavar="HOW", help="of its cells: double, spaced, backslash or none")


def _add_output_flags(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add("-o", "--output", type=_path, required=required, help="a .csv, .parquet or .xlsx file")
    add("--prefix", default="", help="put this before the names of the new columns")
    add("--overwrite", action="store_true", help="replace a file that is there, unless it is an input")
    add = parser.add_argument_group("the form of the output, if not that of the input").add_argument
    add("--output-delimiter", choices=[",", ";", "|", "tab"], metavar="MARK", help="of CSV: , ; | or tab")
    add("--output-decimal", choices=[".", ","], metavar="MARK", help="of the numbers that CSV gains: . or ,")
    add("--output-encoding", metavar="NAME", help="of CSV, such as utf-8")
    add("--output-sheet", metavar="NAME", help="the name of a workbook's sheet")
    add("--bom", action="store_true", help="write CSV in UTF-8, with the mark by which Excel knows it")
    add("--keep-formulas", action="store_true", help="do not guard CSV cells that a spreadsheet would run")


def _add_taxonomy_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("how to read the taxonomy, where the guess is wrong").add_argument
    add("--format", help="text, json, xml, turtle, rdfxml, jsonld, obo, claml or newick")
    add("--language", help="that of the titles, such as fr")
    add("--sheet", help="the sheet of a workbook, or * for all")
    add("--delimiter", metavar="MARK", help="the character between cells, or tab or none")
    add("--split", metavar="HOW", help="how to cut a line: code, spaces, arrows, colon, outline or none")
    add("--header", type=int, metavar="LINE", help="the line of the header, or 0 for none")
    add("--skip", nargs="+", metavar="LINE", help="lines to leave out, such as 3 10-12")
    add("--kind", help="how the nodes nest: paths, levels, edges, parents or codes")
    for role in ("code", "title", "parent", "level"):
        add(f"--{role}", metavar="COLUMN", help=f"the column of {role}s, by its header or its number")
    add("--columns", nargs="+", metavar="COLUMN", help="the only columns to read; levels from the top down")
    add("--sep", help="what separates the names in a path")
    add("--keep-parent", metavar="WHICH", help="of several parents, keep the first, the last or all")
    add("--no-lengths", dest="lengths", action="store_false", help="count every edge as 1")


def _path(text: str) -> Path:
    return Path(text).expanduser()

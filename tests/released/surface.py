"""What a release's docs show, as plain values.

In a checkout of a release, `python surface.py NAME` writes NAME.json with its names, flags and keys, and
NAME.txt with its examples.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import yaml

from hierloss._cli import main

MODULES = [
    "",
    ".encoders",
    ".functional",
    ".hf",
    ".io",
    ".methods",
    ".metrics",
    ".serving",
    ".sklearn",
    ".training",
]
COMMANDS = "train compare predict review evaluate calibrate serve taxonomy check export"
METHODS = (
    "all_vs_all bep_cascade cascade cs_cascade flat_ova hsvm_margin hsvm_slack ova_cascade plug_in ranking "
    "root softmax top_down"
)
CHOICES = [
    "train",
    "train data=text",
    "train data=text experiment=quick trainer=ddp",
    "train data=features",
    "train data=features encoder=mlp",
    "compare data=text",
    *(f"train encoder={name}" for name in ("spelling", "multilingual", "large")),
    *(f"train method={name}" for name in METHODS.split()),
]


def parameters(function):
    """`[name, kind, whether it has a default]` of each public parameter."""
    return [
        [p.name, p.kind.name, p.default is not p.empty]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_") and p.name not in ("self", "cls")
    ]


def signatures():
    """Every public name, and the members that hierloss itself defines; None for what cannot be called."""
    found = {}
    for module in (importlib.import_module(f"hierloss{name}") for name in MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = parameters(thing.__init__ if inspect.isclass(thing) else thing)
            own = [cls for cls in getattr(thing, "__mro__", []) if cls.__module__.startswith("hierloss")]
            for member in sorted({key for cls in own for key in vars(cls) if not key.startswith("_")}):
                value = getattr(thing, member)
                found[f"{path}.{member}"] = parameters(value) if callable(value) else None
    return found


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        assert main(arguments) == 0
    return out.getvalue()


def flags(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def settings(*arguments):
    def flat(values, group=""):
        for key, value in values.items():
            yield from flat(value, f"{group}{key}.") if isinstance(value, dict) else [(group + key, value)]

    return dict(flat(yaml.safe_load(output(*arguments, "--cfg", "job"))))


def examples(text):
    """A page's Python, and its commands."""
    python = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
    shell = "".join(
        block for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M) if not kind
    )
    return python, re.findall(r"^hierloss (.*)", shell.replace("\\\n", ""), re.M)


def write(name):
    pages = {
        page.as_posix(): page.read_text() for page in [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    }
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(pages.values()), re.S))
    words = set(re.findall(r"\w+", code))

    def shown(items):
        return {key: value for key, value in items.items() if re.split("[.:]", key)[-1] in words}

    def is_listed(path):
        """A member must stand in its class's line or section of the reference, or be part of a contract."""
        name, _, member = path.partition(":")[2].partition(".")
        if not member or name in ("Encoder", "Method"):
            return True
        places = re.findall(
            rf"^\| `(?:\w+\.)?{name}\b.*?$|^### `{name}`.*?(?=^##)", pages["docs/api.md"], re.S | re.M
        )
        return any(re.search(rf"[`.]{member}\b", place) for place in places)

    surface = {
        "signatures": {path: x for path, x in shown(signatures()).items() if is_listed(path)},
        "flags": {
            command: sorted(flags(output(command, "--help")) & flags(code)) for command in COMMANDS.split()
        },
        "settings": {choice: shown(settings(*choice.split())) for choice in CHOICES},
    }
    lines = {
        part: [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items()]
        for part, items in surface.items()
    }
    parts = (f'"{part}": {{\n' + ",\n".join(items) + "\n}" for part, items in lines.items())
    Path(f"{name}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
    with Path(f"{name}.txt").open("w") as file:
        for page, (python, commands) in zip(pages, map(examples, pages.values()), strict=True):
            blocks = {"python": python, "": "".join(f"hierloss {line}\n" for line in commands)}
            print(
                f"=== {page}", *(f"```{kind}\n{x}```" for kind, x in blocks.items() if x), sep="\n", file=file
            )


if __name__ == "__main__":
    write(sys.argv[1])

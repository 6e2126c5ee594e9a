"""The public surface as plain values. `python -m tests.released.surface` prints that of a release."""

import contextlib
import importlib
import inspect
import io
import json
import re

import yaml

from hierloss._cli import main

MODULES = ["", ".encoders", ".functional", ".io", ".methods", ".metrics", ".training"]
COMMANDS = ["train", "compare", "predict", "evaluate", "taxonomy", "export"]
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
    *(f"train method={name}" for name in METHODS.split()),
]


def parameters(function):
    """`[name, kind, default]` of each public parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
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


def flags(command):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", output(command, "--help"))))


def settings(*arguments):
    def flat(values, group=""):
        for key, value in values.items():
            yield from flat(value, f"{group}{key}.") if isinstance(value, dict) else [(group + key, value)]

    return dict(flat(yaml.safe_load(output(*arguments, "--show-config"))))


if __name__ == "__main__":
    surface = {
        "signatures": signatures(),
        "flags": {command: flags(command) for command in COMMANDS},
        "settings": {choice: settings(*choice.split()) for choice in CHOICES},
    }
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        + "\n}"
        for section, items in surface.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")

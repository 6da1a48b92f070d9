"""Write settings.md from the settings' own definitions."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ioulab.cli.commands import COMMANDS
from ioulab.cli.flags import flag_of
from ioulab.config.hyp import SECTIONS, build_hyp
from ioulab.schema import Entry, own_first

INTRODUCTION = """\
# Settings

`python docs/write_settings.py` writes this page from the code.

The hyp defaults are those of a long run from scratch under `loss: v5` and `recipe: fast`. Some follow the
[loss family](losses.md#the-three-detection-losses), the optimiser, the run's length and whether it
[starts from trained weights](training.md#recipes). A run's `hyp.yaml` has the values that it used.
"""


def _shown(value: object) -> str:
    value = " ".join(value) if value and isinstance(value, tuple) else value
    return "" if value is None or value == () else f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _meaning(entry: Entry) -> str:
    choices = entry.choices
    return entry.rule.help + (f" ({', '.join(map(_shown, choices))})" if choices else "")


def page() -> str:
    lines, yolov5 = [INTRODUCTION], build_hyp({"recipe": "yolov5"}).to_dict()
    for title, section in zip(("the loss", "optimiser and schedule", "augmentation"), SECTIONS, strict=True):
        lines += [
            f"## Hyp keys: {title}\n",
            "| Key | Default | Under `recipe: yolov5` | Meaning |",
            "|---|---|---|---|",
        ]
        for entry in own_first(section):
            other = _shown(yolov5[entry.key]) if yolov5.get(entry.key, entry.default) != entry.default else ""
            lines.append(f"| `{entry.key}` | {_shown(entry.default)} | {other} | {_meaning(entry)} |")
        lines.append("")
    for name, command in COMMANDS.items():
        lines += [f"## Flags of `{name}`\n", "| Flag | Default | Meaning |", "|---|---|---|"]
        for entry in own_first(command.options):
            flags = ", ".join(f"`{flag}`" for flag in (flag_of(entry.key), *entry.rule.aliases))
            default = entry.default.as_posix() if isinstance(entry.default, Path) else entry.default
            lines.append(f"| {flags} | {'' if entry.type is bool else _shown(default)} | {_meaning(entry)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

"""Write settings.md from the settings' own definitions."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ioulab.cli.commands import COMMANDS
from ioulab.cli.flags import flag_of
from ioulab.config.hyp import SECTIONS, build_hyp
from ioulab.schema import SettingEntry, Settings, own_first

SECTION_TITLES = ("the loss", "optimizer and schedule", "augmentation")
INTRODUCTION = """\
# Settings

`python docs/write_settings.py` writes this page from the code.

The hyp defaults are those of a long run from scratch under `loss: v5` and `recipe: fast`. Some follow the
[loss family](losses.md), the optimizer, the run's length and whether it
[starts from trained weights](training.md#recipes). A run's `hyp.yaml` has the values that it used.
"""


def _shown(value: object) -> str:
    """Return the value as inline code, or an empty string if there is no value."""
    if value is None or value == ():
        return ""
    if isinstance(value, tuple):
        value = " ".join(value)
    elif isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, Path):
        value = value.as_posix()
    return f"`{value}`"


def _meaning(entry: SettingEntry) -> str:
    if not entry.choices:
        return entry.rule.help
    return f"{entry.rule.help}; choices: {', '.join(map(_shown, entry.choices))}"


def _hyp_table(section: type[Settings]) -> str:
    yolov5 = build_hyp({"recipe": "yolov5"}).to_dict()
    lines = ["| Key | Default | Under `recipe: yolov5` | Meaning |", "|---|---|---|---|"]
    for entry in own_first(section):
        yolov5_value = yolov5.get(entry.key, entry.default)
        if_different = "" if yolov5_value == entry.default else _shown(yolov5_value)
        lines.append(f"| `{entry.key}` | {_shown(entry.default)} | {if_different} | {_meaning(entry)} |")
    return "\n".join(lines)


def _flag_table(options: type[Settings]) -> str:
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for entry in own_first(options):
        flags = ", ".join(f"`{flag}`" for flag in (flag_of(entry.key), *entry.rule.aliases))
        default = "" if entry.type is bool else _shown(entry.default)
        lines.append(f"| {flags} | {default} | {_meaning(entry)} |")
    return "\n".join(lines)


def page() -> str:
    """Return the text of settings.md."""
    parts = [INTRODUCTION]
    for title, section in zip(SECTION_TITLES, SECTIONS, strict=True):
        parts.append(f"## Hyp keys: {title}\n\n{_hyp_table(section)}\n")
    for name, command in COMMANDS.items():
        parts.append(f"## Flags of `{name}`\n\n{_flag_table(command.options)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

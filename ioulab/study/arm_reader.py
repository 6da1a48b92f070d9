"""Reading a study's arms from --hyp, --box-loss, --arms and --vary. Nothing here needs torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ioulab.config.hyp import hyp_keys
from ioulab.config.options.common import CLASSIC_FIVE
from ioulab.config.options.training import CompareOptions
from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import keys_by_word
from ioulab.study.arms import OWN_OPTIONS, Arm, build_arm, names_told_apart
from ioulab.system.files import locate, unique_names
from ioulab.system.yaml_files import NOTHING, read_yaml
from ioulab.utils.box_loss_names import parse_box_losses
from ioulab.utils.families import FAMILIES

ARM_LIMIT = 100
FILE_KEYS = ("cfg", "weights", "hyp")
SELF_EXPLANATORY = ("box_loss", "loss", "optimizer")  # their values name an arm without their key
MERGE = "<<"  # with an alias, yaml's way to take another arm's changes
NO_VALUE = (*NOTHING, "none", "scratch")


@dataclass(frozen=True)
class _Part:
    """Holds one row of --arms, one hyp file, one box loss or one value of --vary. An arm has one part of each flag."""

    name: str
    changes: Mapping[str, Any]
    error: Callable[[str], IoULabError] = IoULabError  # it says where the user wrote this part
    is_strict: bool = False  # its arm must read each of its keys


def read_arms(options: CompareOptions) -> list[Arm]:
    """Return the arms that the options name, with the baseline first."""
    factors = _factors(options.vary)
    if "box" in factors and options.tune_gain:
        raise IoULabError("--tune-gain chooses each arm's box gain, so --vary box cannot set it. Leave one out.")
    for key in ("hyp", "loss"):
        if key in factors and getattr(options, key):
            raise IoULabError(f"--vary {key} replaces --{key}. Leave one out.")
    dimensions = [_rows(options), *factors.values()]
    if (count := math.prod(map(len, dimensions))) > ARM_LIMIT:
        raise IoULabError(f"a study has at most {ARM_LIMIT} arms, and this one would have {count:,}.")
    shared: dict[str, Any] = {"hyp": options.hyp[0]} if len(options.hyp) == 1 else {}
    if options.loss:
        shared["loss"] = options.loss
    combinations = list(itertools.product(*dimensions))
    names = unique_names(["/".join(part.name for part in parts if part.name) for parts in combinations])
    arms = [_arm_of(name, parts, shared, options) for name, parts in zip(names, combinations, strict=True)]
    for key in factors:
        if all(key in arm.hyp.unread_keys() for arm in arms):
            raise IoULabError(f"--vary {key}: it {arms[0].hyp.unread_keys()[key]}, so it would change nothing.")
    if options.box_loss or not (options.hyp or options.arms or options.vary):
        _check_box_losses_are_read(arms, options)
    return arms


def _arm_of(name: str, parts: Sequence[_Part], shared: Mapping[str, Any], options: CompareOptions) -> Arm:
    """Build the arm that has those parts. An error names the part that has the faulty key."""
    owners: dict[str, _Part] = {}
    for part in parts:
        if twice := sorted(owners.keys() & part.changes.keys()):
            raise part.error(f"{twice[0]}: the arms set it already. Give it in one place.")
        owners |= dict.fromkeys(part.changes, part)
    try:
        arm = build_arm(name, {**shared, **{key: part.changes[key] for key, part in owners.items()}}, options)
    except SettingError as error:
        if error.key not in owners:
            raise
        raise owners[error.key].error(str(error)) from None
    except IoULabError as error:
        if not parts[0].is_strict:
            raise
        raise parts[0].error(str(error)) from None
    for key, reason in arm.hyp.unread_keys().items():
        if key in owners and owners[key].is_strict:
            raise owners[key].error(f"{key}: {reason}. Remove it, or change the setting that it belongs to.")
    return arm


def _check_box_losses_are_read(arms: Sequence[Arm], options: CompareOptions) -> None:
    if not options.loss and not any(arm.hyp.loss.family.has_box_loss for arm in arms):
        family = arms[0].hyp.loss.loss
        raise IoULabError(f"--box-loss: the hyp file has loss {family}, which has no box loss. Add --loss v4.")


def _rows(options: CompareOptions) -> list[_Part]:
    """Return the arms of --arms, --hyp or --box-loss. --vary alone has one row, which changes nothing."""
    if options.arms and (len(options.hyp) > 1 or options.box_loss):
        raise IoULabError("--arms names the arms. Leave --box-loss out, and give --hyp one file at most.")
    if len(options.hyp) > 1 and (options.box_loss or options.loss):
        raise IoULabError(
            "--box-loss and --loss vary one hyp file. Give one file, or leave those flags out to compare the files."
        )
    if options.arms:
        return _written_rows(options.arms)
    if options.vary and not options.box_loss and len(options.hyp) < 2:
        return [_Part("", {})]
    if options.hyp and not (options.box_loss or options.loss):
        return [_Part(name, {"hyp": path}) for name, path in zip(_file_names(options.hyp), options.hyp, strict=True)]
    rows = [_Part(name, {"box_loss": name}) for name in parse_box_losses(options.box_loss or CLASSIC_FIVE)]
    if options.loss and (baseline := FAMILIES[options.loss].baseline):
        rows.insert(0, _Part(baseline, {"loss": baseline}))
    return rows


def _file_names(paths: Sequence[Path]) -> list[str]:
    """Name each arm after its file: 'eiou' for hyp.eiou.yaml. Where names clash, put the folder's name first."""
    files = [locate(path, "hyp") for path in paths]
    return names_told_apart(files, [file.stem.removeprefix("hyp.") or file.stem for file in files])


def _written_rows(arms: Path | Mapping[str, Any]) -> list[_Part]:
    """Return the arms of an --arms file, or of the dict that Python gives in its place."""
    if isinstance(arms, Mapping):
        return [_row(name, changes, Path(), partial(_error, f"arms: {name}")) for name, changes in arms.items()]
    if not arms.is_file():
        near = suggestion(arms.name, [file.name for file in arms.parent.glob("*.y*ml")])
        raise IoULabError(
            f"--arms {arms}: no such file.{near} It has a line for each arm, such as 'big: {{imgsz: 640}}'."
        )
    file = read_yaml(arms)
    if not file.values:
        raise IoULabError(f"{arms} has no arms. Write a line for each, such as 'baseline: {{}}'.")
    return [_row(name, changes, arms.parent, partial(file.error, name)) for name, changes in file.values.items()]


def _row(name: str, written: object, folder: Path, error: Callable[[str], IoULabError]) -> _Part:
    if not name.strip():
        raise error("an arm needs a name.")
    if written is None or written in NOTHING:
        written = {}
    if not isinstance(written, Mapping):
        raise error(f"expected an arm's name and its changes, such as 'big: {{imgsz: 640}}', not {written!r}.")
    changes = dict(_row(name, written[MERGE], folder, error).changes) if MERGE in written else {}
    own_keys = set()
    for word, value in written.items():
        if word == MERGE:
            continue
        key = _known_key(str(word), error)
        if key in own_keys:
            raise error(f"{key} is given twice. Keep one.")
        own_keys.add(key)
        changes[key] = _value(key, value, folder, error)
    return _Part(name.strip(), changes, error, is_strict=True)


def _factors(words: Sequence[str]) -> dict[str, list[_Part]]:
    """Return the values of each key that --vary names. A word with no '=' goes on with the last key's values."""
    written: dict[str, list[str]] = {}
    values = None
    for word in words:
        if "=" in word:
            name, _, word = word.partition("=")
            key = _known_key(name.strip(), partial(_error, "--vary"))
            if key in written:
                raise IoULabError(f"--vary: {key} is given twice. Give all its values at once, as in {key}=a,b.")
            values = written[key] = []
        if values is None:
            raise IoULabError(f"--vary: write a key and its values, as in imgsz=320,640, not {word!r}.")
        values += [value.strip() for value in word.replace("，", ",").split(",") if value.strip()]  # noqa: RUF001
    return {key: _levels(key, values) for key, values in written.items()}


def _levels(key: str, written: Sequence[str]) -> list[_Part]:
    error = partial(_error, "--vary")
    if len(set(written)) < max(len(written), 2):
        raise error(f"{key} needs two different values or more, each once, as in {key}=a,b. The baseline's is first.")
    values = [_value(key, text.split() if key == "freeze" and " " in text else text, Path(), error) for text in written]
    names = [text if key in SELF_EXPLANATORY else f"{key}={text}" for text in written]
    if key in FILE_KEYS:
        stems = [_file_label(key, value) for value in values]
        names = names_told_apart([value or Path() for value in values], stems)
    return [_Part(name, {key: value}, error) for name, value in zip(names, values, strict=True)]


def _file_label(key: str, file: Path | None) -> str:
    if file is None:
        return "scratch" if key == "weights" else f"{key}=none"
    return file.name if key == "weights" else file.stem.removeprefix("hyp.")


def _known_key(word: str, error: Callable[[str], IoULabError]) -> str:
    """Return the option or the hyp key that a word names. It may be spelt as its flag is, such as img."""
    spelt = word.lstrip("-").replace("-", "_")
    options = keys_by_word(CompareOptions)
    key = options.get(spelt, spelt)
    known = [*OWN_OPTIONS, "hyp", *hyp_keys()]
    if key in known:
        return key
    if key in options:
        flag = key.replace("_", "-")
        raise error(f"{key} is the same for all arms, so that they can be compared. Give it as --{flag}.")
    if ":" in word or "=" in word:
        raise error(f"{word}: write 'key: value', with a space after the colon.")
    raise error(f"{word}: unknown key.{suggestion(spelt, known)} Use a hyp key, or {', '.join(OWN_OPTIONS)} or hyp.")


def _value(key: str, written: Any, folder: Path, error: Callable[[str], IoULabError]) -> Any:
    """Return an option's value, with 'none' for its default. A file is looked for in `folder` first."""
    if key not in (*OWN_OPTIONS, "hyp"):
        return written
    if written is None or written in NO_VALUE:
        return getattr(CompareOptions, key) if key != "hyp" else None
    if key not in FILE_KEYS:
        return written
    if not isinstance(written, str | Path):
        raise error(f"{key}: expected a file's name, not {written!r}.")
    path = Path(written).expanduser()
    return folder / path if (folder / path).exists() else path


def _error(place: str, problem: str) -> IoULabError:
    return IoULabError(f"{place}: {problem}")

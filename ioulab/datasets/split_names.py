"""Telling which split a folder or a file is named for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
TRANSLATIONS = {  # Chinese, Japanese and Korean
    **dict.fromkeys(("训练", "訓練", "学習", "학습", "훈련"), "train"),
    **dict.fromkeys(("验证", "驗證", "検証", "검증"), "val"),
    **dict.fromkeys(("测试", "測試", "テスト", "테스트"), "test"),
}
SPLIT_OF_WORD = SPLIT_WORDS | TRANSLATIONS
# These words say what a folder or file holds, whatever the dataset shows.
FILLER = (
    "(?:jpeg)?images?|imgs?|labels?|annotations?|instances|data(?:set)?|set|split|list|obj|dev|yolo|coco|voc"
    "|json|txt|csv|xml|集|数据|图片|用"
)
TEST_KINDS = {"a", "b", "public", "private", "final"}  # as competitions name their test splits
WORD = re.compile(r"[a-z]+|[^\W\d_a-z]+")
SPLIT_NAME = re.compile(rf"(?:{FILLER})*({'|'.join(SPLIT_OF_WORD)})(?:{FILLER})*")


class _Mention(NamedTuple):
    """This is a split's word in a name, with the other words around it, fillers aside."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]


def split_named_by(names: Sequence[str]) -> str | None:
    """Return the split of the first name that says nothing else, like 'val2017' or 'obj_valid_data'."""
    matches = (SPLIT_NAME.fullmatch("".join(WORD.findall(name.lower()))) for name in names)
    return next((SPLIT_OF_WORD[match[1]] for match in matches if match), None)


def split_mentioned_by(names: Sequence[str]) -> str | None:
    """Return the split that the names are for, or else the first whose word they hold, like 'fish_val'."""
    mention = _mention(names)
    return mention.split if mention else None


def _mention(names: Sequence[str]) -> _Mention | None:
    if split := split_named_by(names):
        return _Mention(split, (), ())
    for name in names:
        words = _words(name)
        for index, word in enumerate(words):
            if word in SPLIT_OF_WORD:
                return _Mention(SPLIT_OF_WORD[word], words[:index], words[index + 1 :])
    return None


def _words(name: str) -> tuple[str, ...]:
    return tuple(word for word in WORD.findall(name.lower()) if not re.fullmatch(FILLER, word))


def splits_of(paths: Iterable[Path], root: Path) -> dict[Path, str | None]:
    """Return the split that each path is named for.

    A name that says more, like 'fish_val', counts only beside a plain name, one for another split, or 'fish'.
    Many things start with 'test', so 'test_tube' counts only beside a name like 'train_tube'.
    """
    mentions = {path: _mention(path.relative_to(root).parts) for path in paths}
    splits_by_other_words = defaultdict(set)
    for mention in filter(None, mentions.values()):
        splits_by_other_words[mention.before, mention.after].add(mention.split)
    mentioned_splits = set().union(*splits_by_other_words.values())

    unmentioned = (path for path, mention in mentions.items() if not mention)
    other_names = {_words(name) for path in unmentioned for name in path.relative_to(root).parts}

    def counts(mention: _Mention) -> bool:
        if not mention.before and not mention.after:
            return True
        if mention.split == "test" and not TEST_KINDS.issuperset(mention.after):
            return len(splits_by_other_words[mention.before, mention.after]) > 1
        has_namesake = mention.before + mention.after in other_names
        return has_namesake or len(mentioned_splits) > 1 or ((), ()) in splits_by_other_words

    return {path: mention.split if mention and counts(mention) else None for path, mention in mentions.items()}


def group_by_split(paths: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Group paths by the split that they are named for. The others are the train split, unless there is one."""
    groups: defaultdict[str | None, list[Path]] = defaultdict(list)
    for path, split in splits_of(paths, root).items():
        groups[split].append(path)
    if None in groups:
        groups.setdefault("train", groups[None])
    return {split: group for split, group in groups.items() if split}

"""Infer the metric and its direction from the names in a table of runs.

The word lists are incomplete, so an unknown word raises `TableError` instead of being guessed.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import dropwhile

from kenian.tables import TableError, normalize_name, quote_text

LOSS_WORDS = {
    *("loss", "losses", "error", "errors", "err", "nll", "xent", "crossentropy", "logloss"),
    *("mse", "rmse", "mae", "mape", "ppl", "perplexity", "bpb", "bpc", "wer", "cer"),
}
GENERIC_WORDS = {
    *("test", "val", "valid", "validation", "eval", "dev", "train", "training", "final", "last"),
    *("best", "mean", "average", "avg", "value", "values", "result", "results", "metric"),
    *("metrics", "summary", "table", "sep", "run", "runs", "seed", "seeds", "experiment"),
    *("experiments", "comparison", "optimizer", "optimizers", "report", "the", "vs", "epoch"),
}
_ARM_WORDS = {
    *("adam", "adamw", "sgd", "lion", "kenian", "muon", "soap", "sam", "shampoo", "baseline"),
    *("candidate", "arm", "opt", "model", "variant", "method", "v", "lr", "wd", "tuned", "default"),
    *("cosine", "linear", "constant", "decay", "warmup", "schedule", "momentum", "ema"),
    *("ours", "mine", "my", "new", "old"),
}
_SCORE_WORDS = {
    *("acc", "accuracy", "auc", "auroc", "bleu", "iou", "miou", "reward", "rouge", "score")
}
_NEGATION_WORDS = {"neg", "negative", "negated", "inverse", "minus", "and"}
_PHRASE_BOUNDARY = re.compile(
    r"[(),:;@]|\b(?:at|on|by|of|for|in|per|with|after|over|across)\b", re.I
)
_METADATA_LINE = re.compile(r"```|\W*(exported|generated|created|date|source|author)\b", re.I)
_MAX_NAME_LENGTH = 400
_STATED_DIRECTION = re.compile(r"(lower|higher) is better")

_ARROWS = dict.fromkeys("↑⇑⬆▲↗⇧🔼", "higher") | dict.fromkeys("↓⇓⬇▼↘⇩🔽", "lower")
# A percent sign after a digit belongs to a setting, as in `warmup_5%`.
_DIRECTION_HINT = re.compile(rf"[{''.join(_ARROWS)}]|(?<![\d ]) ?%|^%|uparrow|downarrow")


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words: `valAcc`, `val_acc` or `Val acc`."""
    name = name[:_MAX_NAME_LENGTH]
    return re.findall(
        r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-zA-Z])", " ", name))
    )


def remove_words(name: str, phrase: str) -> str | None:
    """Return `name` without the words of `phrase`; None unless it has those words and others."""
    if match := _search_words(name, split_words(phrase)):
        return (name[: match.start()] + name[match.end() :]).strip(" _-./:") or None
    return None


def find_shared_metrics(columns: Sequence[str]) -> dict[str, int]:
    """Return the metrics in a wide table's headers, such as `acc` in `adamw_acc`, with counts.

    A metric is the longest suffix that headers share, or else a short shared prefix.
    """
    for step in (-1, 1):
        affixes = [
            [
                tuple(column_words[::step][:count][::step])
                for count in range(1, min(len(column_words), 9))
            ]
            for column_words in map(split_words, columns)
        ]
        affix_counts = Counter(affix for column_words in affixes for affix in column_words)
        longest_affixes = [
            next((affix for affix in column_words[::-1] if affix_counts[affix] > 1), ())
            for column_words in affixes
        ]
        if step < 0:  # in `cosine_decay_acc` the leading words belong to the arm
            longest_affixes = [tuple(dropwhile(_is_arm_word, affix)) for affix in longest_affixes]
        metric_counts = Counter(
            affix for affix in longest_affixes if set(_strip_digits(affix)) - _ARM_WORDS
        )
        if step > 0:  # a prefix shared by only some columns is more often a family of optimizers
            is_shared_by_all = metric_counts.total() == len(columns)
            metric_counts = Counter(
                {
                    affix: count
                    for affix, count in metric_counts.items()
                    if len(affix) < 4
                    and affix[0] not in _ARM_WORDS
                    and (is_shared_by_all or (LOSS_WORDS | _SCORE_WORDS).intersection(affix))
                }
            )
        if metric_counts:
            matches = {
                affix: _search_words(columns[longest_affixes.index(affix)], affix)
                for affix in metric_counts
            }
            return {
                match[1] if (match := matches[affix]) else " ".join(affix): metric_counts[affix]
                for affix in metric_counts
            }
    return {}


def are_compatible(metric: str, column_metric: str) -> bool:
    """Return False if exactly one of `metric` and `column_metric` names a loss."""
    is_named = _find_subject(metric, GENERIC_WORDS) and _find_subject(column_metric, GENERIC_WORDS)
    return not is_named or LOSS_WORDS.isdisjoint(split_words(metric)) == LOSS_WORDS.isdisjoint(
        split_words(column_metric)
    )


def infer_lower_is_better(
    names: Sequence[str],
    titles: Sequence[str],
    arm_headers: Sequence[str],
    arms: Sequence[str],
    are_percentages: bool,
) -> bool | None:
    """Return the stated direction, True for a loss or an error, or None for unnamed values.

    Raises:
        TableError: If the values have another name, or no name but an arrow or a percent sign.
    """
    for text in (*names, *titles):
        if stated := _STATED_DIRECTION.search(normalize_name(text)):
            return stated[1] == "lower"
    # An arrow in a title, or on only some arms, may describe a setting, so it is ignored.
    for labels in (names[:1], arm_headers, arms):
        arrows = {tuple(sorted({_ARROWS[c] for c in label if c in _ARROWS})) for label in labels}
        if arrows in ({("lower",)}, {("higher",)}):
            return arrows == {("lower",)}
    ignored_words = (
        GENERIC_WORDS
        | _ARM_WORDS
        | {word for arm in arms for word in split_words(arm)} - LOSS_WORDS - _SCORE_WORDS
    )
    descriptions = [name for name in names if _find_subject(name, GENERIC_WORDS | _ARM_WORDS)]
    unclear_names = [
        name for name in descriptions if not _is_loss(name, GENERIC_WORDS | _ARM_WORDS)
    ]
    if not descriptions:
        descriptions = [
            title
            for title in titles
            if _find_subject(title, ignored_words) and not _METADATA_LINE.match(title)
        ][:1]
        unclear_names = [title for title in descriptions if not _is_loss(title, ignored_words)]
        unclear_names += [arm for arm in arms if _SCORE_WORDS.intersection(split_words(arm))]
    if not descriptions:
        labels = [*names, *titles, *arm_headers, *arms]
        unclear_names += [
            label for label in labels if _DIRECTION_HINT.search(normalize_name(label))
        ]
        unclear_names += ["%"] * are_percentages
    if unclear_names:
        raise TableError(
            f"{quote_text(unclear_names[0])} does not plainly name a loss or an error. Say whether "
            "higher is better or lower is better.",
            "lower_is_better",
        )
    return True if descriptions else None


def _search_words(name: str, phrase_words: Sequence[str]) -> re.Match[str] | None:
    """Find `phrase_words` in `name`, including the punctuation and brackets around them."""
    separator = r"[\W_]*"
    edge = r"(?:(?<![^\W_])|(?![^\W_])|(?-i:(?<=[a-z])(?=[A-Z])))"
    pattern = f"{separator}{edge}({separator.join(map(re.escape, phrase_words))}){edge}[])]?"
    return re.search(pattern, name[:_MAX_NAME_LENGTH], re.IGNORECASE) if phrase_words else None


def _is_arm_word(word: str) -> bool:
    return word != "1" and _ARM_WORDS.issuperset(_strip_digits([word]))  # as in 1 - error


def _strip_digits(name_words: Iterable[str]) -> list[str]:
    """Remove the digits from each word: `top1` becomes `top`, and `10` is dropped."""
    return [word for token in name_words if (word := re.sub(r"\d+(e\d*)?", "", token))]


def _find_subject(name: str, ignored_words: set[str]) -> list[str]:
    """Return the first phrase's significant words: `accuracy` in "accuracy at best loss"."""
    for phrase in _PHRASE_BOUNDARY.split(name[:_MAX_NAME_LENGTH].replace("_", " ")):
        phrase = re.sub(
            r"(?i)cross\W?entropy|neg(ative)?\W?log\W?likelihood|error rate", "loss", phrase
        )
        if significant_words := _strip_digits(
            word for word in split_words(phrase) if word not in ignored_words
        ):
            return significant_words
    return []


def _is_loss(name: str, ignored_words: set[str]) -> bool:
    *others, last = _find_subject(name, ignored_words)
    is_inverted = (_SCORE_WORDS | _NEGATION_WORDS).intersection(others) or re.match(
        r"[\s#]*((1|100)\W|[-−])", name
    )
    return last in LOSS_WORDS and not is_inverted

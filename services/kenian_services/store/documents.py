"""Serializers for the tables' JSON columns, and cleanup of their text columns."""

import unicodedata
from typing import Annotated

from pydantic import Field, TypeAdapter

from kenian_schemas.plans import ArmProgress
from kenian_schemas.tasks import Curve, Outcome, Task, TrainingOutcome, TrialOutcome

TASK: TypeAdapter[Task] = TypeAdapter(Annotated[Task, Field(discriminator="kind")])
OUTCOME: TypeAdapter[Outcome] = TypeAdapter(Annotated[Outcome, Field(discriminator="kind")])
TRIAL_OUTCOME = TypeAdapter(TrialOutcome)
CURVE = TypeAdapter(Curve)
ARMS = TypeAdapter(list[ArmProgress])
EMPTY_TRAINING_OUTCOME = OUTCOME.dump_json(TrainingOutcome(trials=[])).decode()

MAX_TRACEBACK_LENGTH = 32_000
_MAX_MESSAGE_LENGTH = 8000
_TRUNCATION_MARK = "\n[... truncated ...]\n"


def sanitize_text(text: str, max_length: int = _MAX_MESSAGE_LENGTH) -> str:
    """Return `text` without the NULs and lone surrogates that SQL text cannot hold.

    Text over `max_length` characters is truncated in the middle, since a cause is usually last.
    """
    if len(text) > max_length:
        head_length = max_length // 4
        tail_length = max_length - head_length - len(_TRUNCATION_MARK)
        text = text[:head_length] + _TRUNCATION_MARK + text[-tail_length:]
    return text.replace("\0", " ").encode(errors="replace").decode()


def normalize_text(*texts: str) -> str:
    """Return `texts` for searching: one per line, without case, accents or compatibility forms.

    This is done in Python because SQLite folds the case of ASCII characters only.
    """
    characters = unicodedata.normalize("NFKD", "\n".join(texts)).casefold()
    return "".join(character for character in characters if not unicodedata.combining(character))

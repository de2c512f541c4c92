"""Refuses a tokenizer that numbers its tokens otherwise than the one that the weights learned."""

import hashlib
import json
from collections.abc import Iterable

from meshfit.checkpoints.record import DATA_KEY
from meshfit.data.texts import Encoder
from meshfit.engine.progress import Progress
from meshfit.errors import UsageError
from meshfit.trees import Json


def recorded(encoders: Iterable[Encoder], last: Json) -> Json:
    """The data state's entry for the tokenizers. With none, that of the `last` state stands."""
    sizes = [(each, len(each.tokenizer)) for each in _distinct(encoders)]
    found = [{"size": size, "digest": _digest(each, size)} for each, size in sizes]
    found = found or last.get("vocabularies", [])
    return {"vocabularies": found} if found else {}


def refuse_another(progress: Progress, encoders: Iterable[Encoder]) -> None:
    """Raises unless each tokenizer has a trained vocabulary, with or without tokens after it."""
    known = progress.hooks.get(DATA_KEY, {}).get("vocabularies")
    if not (known and progress.step) or progress.parent:
        return
    for each in _distinct(encoders):
        if not any(_digest(each, x["size"]) == x["digest"] for x in known):
            raise UsageError(
                f"The tokenizer given to {each.caller} does not number its tokens as the one that "
                f"trained step {progress.step}, so the model would misread every text. Use that "
                "one; if make_data trains a tokenizer, save it once and load it. To go on with "
                "this one regardless, use a new workdir with resume_from."
            )


def _distinct(encoders: Iterable[Encoder]) -> Iterable[Encoder]:
    return {id(each.tokenizer): each for each in encoders}.values()


def _digest(encoder: Encoder, size: int) -> str:
    tokens = list(map(encoder.tokenizer.backend_tokenizer.id_to_token, range(size)))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]

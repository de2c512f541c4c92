"""Opens a source for the functions that need every example by its index."""

from typing import Any

from meshfit.data.fields import UNNAMED
from meshfit.data.sources import Source, open_source
from meshfit.errors import UsageError


def open_whole(source: Any, caller: str) -> Source:
    if isinstance(source, dict) and any(hasattr(x, "column_names") for x in source.values()):
        raise UsageError(
            f"{caller} got the splits {list(source)}. Give it one, as in dataset['train']."
        )
    opened = open_source(source, UNNAMED)
    if opened.is_stream:
        raise UsageError(
            f"{caller} needs a source with a length, such as a list or a datasets table that is "
            "not streamed."
        )
    if opened.mixture:
        raise UsageError(f"A mixture is endless: give {caller} each part, and mix the results.")
    if opened.buckets:
        raise UsageError(f"Padding comes last: do not give {caller} the result of pad_to_buckets.")
    return opened

"""Which words of a decode are safe to commit."""

from collections.abc import Sequence

from speech_server.policy.script import comparable
from speech_server.policy.words import Word

_ENOUGH_CONTEXT = 4  # more audio rarely changes a word that this many others follow
_SURE_OF_LAST = 0.9


def safe_count(words: Sequence[Word], previous: Sequence[Word], *, confidence: float, at_pause: bool) -> int:
    """How many leading words to commit. `previous` is the uncommitted tail of the decode before.

    A word is safe when both decodes agree on it, Whisper is confident of it, or enough words follow it. The last word
    may have been cut in half, so it needs a pause after it, or both agreement and near certainty. Punctuation waits for
    the next word: Whisper ends every clip with a full stop, and once that is forced it tends to write no more.
    """
    spoken = [(index, word) for index, word in enumerate(words) if word.spoken]
    earlier = [comparable(word.text) for word in previous if word.spoken]
    count = 0
    for place, (index, word) in enumerate(spoken):
        agreed = place < len(earlier) and earlier[place] == comparable(word.text)
        following = len(spoken) - place - 1
        if following or at_pause:
            safe = agreed or word.confidence >= confidence or following >= _ENOUGH_CONTEXT
        else:
            safe = agreed and word.confidence >= _SURE_OF_LAST
        if not safe:
            break
        count = index + 1
    return count

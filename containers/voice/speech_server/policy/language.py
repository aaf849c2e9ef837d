"""Follows the spoken language, utterance by utterance, when the caller names none."""

from collections.abc import Mapping

from speech_server.audio import frames

_LITTLE_SPEECH = frames(1)
_ENOUGH_SPEECH = frames(3)


class LanguageTracker:
    def __init__(self, named: str | None) -> None:
        self.current = named or "en"
        self.named = named is not None
        self.established = False
        """Whether some utterance has shown `current` clearly. A short "OK" does not then change it."""

    def switch(self, probabilities: Mapping[str, float], speech_frames: int) -> bool:
        """Adopts the language that Whisper hears if the evidence is enough, and says whether that changed it."""
        if self.named or not probabilities:
            return False
        best = max(probabilities, key=probabilities.__getitem__)
        clear = speech_frames >= _LITTLE_SPEECH and probabilities[best] >= 0.7
        ruled_out = speech_frames >= _ENOUGH_SPEECH and probabilities.get(self.current, 0) < 0.1
        if best == self.current or (self.established and not clear and not ruled_out):
            return False
        self.current, self.established = best, False
        return True

    def confirm(self, probabilities: Mapping[str, float], speech_frames: int) -> bool:
        """Whether words may be committed, which fixes the language until the utterance ends."""
        if self.named:
            return True
        probability = probabilities.get(self.current, 0)
        if speech_frames < _LITTLE_SPEECH:
            return self.established and probability >= 0.85
        sure = speech_frames >= _ENOUGH_SPEECH or probability >= (0.6 if self.established else 0.85)
        self.established |= sure
        return sure

"""Compares what a model said with a reference."""

import re
import unicodedata

import jiwer

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese


def words(text: str) -> list[str]:
    """Without case or punctuation. In scripts that have no spaces, each character is a word."""
    text = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    text = "".join(" " if unicodedata.category(character)[0] in "PSC" else character for character in text)
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def word_errors(reference: str, heard: str) -> tuple[int, int]:
    """The substitutions, deletions and insertions, and the number of words in the reference."""
    expected = words(reference)
    counts = jiwer.process_words(" ".join(expected), " ".join(words(heard)))
    return counts.substitutions + counts.deletions + counts.insertions, len(expected)


def contains_answer(reference: str, answer: str) -> bool:
    """True if the answer holds the reference, or one of its alternatives parted by |, as whole words."""
    said = f" {' '.join(words(answer))} "
    return any(f" {' '.join(words(option))} " in said for option in reference.split("|") if words(option))

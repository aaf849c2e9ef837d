import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from triton_steps.similarity import PairTokenizer, Scoring, verdict


@pytest.fixture(scope="module")
def tokenizer(weights):
    return PairTokenizer(weights / "similarity")


@pytest.fixture(scope="module")
def token_id(weights):
    return Tokenizer.from_file(str(weights / "similarity/tokenizer.json")).token_to_id


def test_a_score_on_a_border_belongs_to_the_band_below():
    bands = {"equivalent": (1, 0.801), "similar": (0.8, 0.601), "related": (0.6, 0.401), "different": (0.4, 0)}
    for band, scores in bands.items():
        assert [verdict(score) for score in scores] == [band, band]


def test_the_score_is_the_probability_of_the_label_that_means_similar():
    logits = np.array([[0, np.log(3)], [1000, -1000]], dtype=np.float32)
    assert Scoring(2, 1, 0).probability(logits) == pytest.approx([0.75, 0])
    assert Scoring(2, 0, 0).probability(logits) == pytest.approx([0.25, 1])
    assert Scoring(1, 0, 0).probability(logits[:, 1:]) == pytest.approx([0.75, 0])


@given(st.integers(1, 700), st.integers(1, 700))
@example(254, 255)
@example(255, 255)
@example(20_000, 20_000)
def test_a_pair_is_cut_only_past_512_tokens_and_the_longer_text_first(tokenizer, token_id, first, second):
    tokens, (truncated,) = tokenizer.encode([("春" * first, "花" * second)])
    ids, types, mask = (tokens[name][0].tolist() for name in ("input_ids", "token_type_ids", "attention_mask"))
    a, b = ids.count(token_id("春")), ids.count(token_id("花"))
    assert truncated == (first + second + 3 > 512)
    assert a + b == min(first + second, 509) and a >= min(first, 254) and b >= min(second, 254)
    padding = [0] * (509 - a - b)
    assert ids == [*map(token_id, ["[CLS]", *"春" * a, "[SEP]", *"花" * b, "[SEP]"]), *padding]
    assert types == [0] * (a + 2) + [1] * (b + 1) + padding
    assert mask == [1] * (a + b + 3) + padding


def test_a_separator_that_the_caller_typed_is_text(tokenizer, token_id):
    tokens, _ = tokenizer.encode([("好[SEP]好", "好")])
    assert tokens["input_ids"][0].tolist().count(token_id("[SEP]")) == 2

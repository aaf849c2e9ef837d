"""A stream outlives its connections, on both transports."""

import asyncio
import itertools
import re
import signal
import threading
import time
from contextlib import ExitStack

import jiwer
import pytest

from sagestream import Busy, Delta, RetryPolicy, Unavailable, VoiceClient
from sagestream.client.audio import decode
from speech_server.settings import Settings
from tests.client.faults import speak_through_faults
from tests.client.marked_speech import SENTENCE_SECONDS, WORDS_A_SENTENCE, marked_speech
from tests.client.processes import PATIENCE, listening
from tests.support.data import speech_clip
from tests.support.rehearsal import SAMPLE, SAMPLE_TEXT
from tests.voice.serving import serving

both_transports = pytest.mark.parametrize(("transport", "style"), [("bidirectional", "async"), ("session", "sync")])


def plain(text):
    return " ".join(re.findall(r"[\w']+", text.lower())).replace("7", "seven")


@both_transports
def test_twenty_faults_change_no_word_and_no_time(fleet_of, tone_reader, transport, style):
    pcm, words = marked_speech(8)
    fleet = fleet_of(tone_reader)
    with listening(fleet.ready_file, transport, style) as listener:
        speak_through_faults(fleet, listener, pcm, transport, seed=6)
        transcript = listener.finish()
    assert transcript["text"].split() == words
    assert transcript["audio_seconds"] == 8 * SENTENCE_SECONDS
    for segment in transcript["segments"]:
        for word in segment["text"].split():
            sentence, place = divmod(int(word[1:]), WORDS_A_SENTENCE)
            assert segment["start"] <= sentence * SENTENCE_SECONDS + 0.6 + 0.4 * place <= segment["end"], segment


@pytest.fixture(scope="module")
def whisper(whisper_dir):
    from speech_server.recognizers.with_transformers import TransformersRecognizer

    return TransformersRecognizer(Settings(model_dir=whisper_dir))


@pytest.mark.engines
@pytest.mark.timeout(1500)
@both_transports
def test_twenty_faults_in_human_speech_lose_and_double_nothing(fleet_of, whisper, transport, style):
    names = ["lj-LJ001-0002", "ls-clean-1089-134691-0001", "lj-LJ001-0004", "lj-LJ001-0006", "lj-LJ001-0008"]
    clips = [speech_clip(f"{name}.flac") for name in [*names, "ls-clean-1995-1837-0001"]]
    sounds = [b"".join(decode(file)) + bytes(32_000) for file, _ in clips]
    fleet = fleet_of(whisper, decode_seconds=400, reply_seconds=400)
    with listening(fleet.ready_file, transport, style) as listener:
        speak_through_faults(fleet, listener, b"".join(sounds), transport, seed=20)
        transcript = listener.finish()

    # Each clip's words must lie in that clip's time. Whisper mishears some, but those are substitutions.
    start, counts = 0, []
    for sound, (_, reference) in zip(sounds, clips, strict=True):
        end = start + len(sound) / 32_000
        inside = [each for each in transcript["segments"] if start <= (each["start"] + each["end"]) / 2 < end]
        assert inside[0]["start"] == pytest.approx(start, abs=0.8)
        assert inside[-1]["end"] == pytest.approx(end - 1, abs=0.8)
        counts.append(jiwer.process_words(plain(reference), plain(" ".join(each["text"] for each in inside))))
        print(jiwer.visualize_alignment(counts[-1], show_measures=False, skip_correct=False))
        start = end
    assert sum(each.deletions + each.insertions for each in counts) <= 2  # "wood cutters" for "woodcutters"
    assert sum(each.substitutions for each in counts) <= 0.12 * sum(len(each.references[0]) for each in counts)


@pytest.mark.parametrize("how", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.engines)])
def test_the_real_server_restarts_in_mid_sentence(voice_rehearsal, how):
    pcm, cut = b"".join(decode(SAMPLE)), round(32_000 * 5.3)
    with ExitStack() as stack:
        ways = [("bidirectional", "sync"), ("session", "async")]
        listeners = [stack.enter_context(listening(voice_rehearsal.ready_file, *way)) for way in ways]
        for listener in listeners:
            listener.feed(pcm[:cut])
        for listener in listeners:
            listener.wait_for(lambda listener=listener: listener.events("Delta"))
        voice_rehearsal.container.restart(how)
        for listener in listeners:
            listener.feed(pcm[cut:])
        for listener in listeners:
            transcript = listener.finish()
            assert listener.events("Reconnecting")
            counts = jiwer.process_words(plain(SAMPLE_TEXT), plain(transcript["text"]))
            assert (counts.deletions, counts.insertions) == (0, 0), transcript
            assert counts.substitutions <= 1, transcript
            assert transcript["segments"][-1]["end"] == pytest.approx(len(pcm) / 32_000, abs=0.3)


@both_transports
def test_words_arrive_while_the_source_pauses_and_the_stream_survives_the_pause(
    fleet_of, tone_reader, transport, style
):
    pcm, words = marked_speech(2)
    fleet, cut = fleet_of(tone_reader, idle_seconds=1), 32_000 * SENTENCE_SECONDS
    with listening(fleet.ready_file, transport, style) as listener:
        listener.feed(pcm[:cut])
        listener.wait_for(lambda: listener.events("Segment") and not fleet.server.metric("active_streams"))
        listener.feed(pcm[cut:])
        assert listener.finish()["text"].split() == words


@both_transports
def test_a_caller_waits_for_an_instance_that_is_still_loading(stand_in, tone_reader, transport, style):
    pcm, words = marked_speech(1)
    loaded = threading.Event()
    with (
        serving(tone_reader, load=lambda _: loaded.wait(PATIENCE) and tone_reader) as server,
        listening(stand_in(f"http://127.0.0.1:{server.port}").ready_file, transport, style) as listener,
    ):
        listener.feed(pcm)
        listener.wait_for(lambda: len(listener.events("Reconnecting")) > 4)
        loaded.set()
        assert listener.finish()["text"].split() == words


def test_a_session_fetches_words_that_were_decoded_after_its_last_chunk(fleet_of, tone_reader, monkeypatch):
    pcm, words = marked_speech(1)
    decode_now, may_decode = tone_reader.decode, threading.Event()

    async def decode_later(request):
        await asyncio.to_thread(may_decode.wait, PATIENCE)
        return await decode_now(request)

    fleet = fleet_of(tone_reader)
    monkeypatch.setattr(tone_reader, "decode", decode_later)
    with listening(fleet.ready_file, "session") as listener:
        listener.feed(pcm)
        listener.wait_for(lambda: fleet.server.metric("audio_seconds_total") >= SENTENCE_SECONDS - 0.1)
        time.sleep(SENTENCE_SECONDS / 2 + 0.5)  # The call that brought the audio has returned without its words.
        may_decode.set()
        listener.wait_for(lambda: listener.events("Segment"))
        assert listener.finish()["text"].split() == words


def test_an_endpoint_that_stays_full_ends_in_busy(fleet_of, tone_reader):
    fleet = fleet_of(tone_reader)
    make_room = fleet.fill()
    client = VoiceClient(fleet.ready_file, retry=RetryPolicy(patience_seconds=0.3, first_delay_seconds=0.05))
    events = []
    with pytest.raises(Busy, match="at its limit of 1 live streams"):
        events.extend(client.stream([bytes(3200)]))
    make_room()
    assert events
    assert [event.attempt for event in events] == list(range(1, len(events) + 1))


def test_an_endpoint_that_never_returns_ends_in_unavailable(fleet_of, tone_reader):
    fleet = fleet_of(tone_reader)
    client = VoiceClient(fleet.ready_file, retry=RetryPolicy(patience_seconds=0.3, first_delay_seconds=0.05))
    with pytest.raises(Unavailable):
        for event in client.stream(itertools.repeat(marked_speech(1)[0]), language="en"):
            if isinstance(event, Delta):
                fleet.server.drain()

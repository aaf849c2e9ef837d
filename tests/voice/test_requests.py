"""The three transports' contracts, and what bad input is told."""

import json
import threading

import numpy as np
import pytest

from tests.voice.recordings import saved
from tests.voice.serving import Counting, b64, eventually, pcm16, serving

APPEND = "input_audio_buffer.append"


@pytest.fixture(scope="module")
def server(vocabulary):
    with serving(Counting(vocabulary)) as running:
        yield running


def test_ping_says_503_until_the_model_has_loaded(counting):
    loaded = threading.Event()
    with serving(counting, load=lambda _: loaded.wait() and counting) as server:
        assert server.post(audio=b64(bytes(3200))).json()["code"] == "not_ready"
        with server.socket() as live:
            assert live.until("error")["code"] == "not_ready"
        loaded.set()
        eventually(lambda: server.ping() == 200)
        assert server.http.post("/ping").status_code == 200


@pytest.mark.parametrize("frames", ["text", "binary JSON", "raw"])
def test_deltas_join_to_the_final_text_however_the_audio_is_framed(server, speech, frames):
    data = pcm16(speech)
    with server.socket() as live:
        assert live.until("session.created")["id"]
        live.tell("session.update", model="any/name", language="en-US")
        live.tell("input_audio_buffer.commit")  # clients written for vLLM start like this
        for chunk in (data[start : start + 3201] for start in range(0, len(data), 3201)):
            event = json.dumps({"type": APPEND, "audio": b64(chunk)})
            live.send({"text": event, "binary JSON": event.encode(), "raw": chunk}[frames])
        done = live.finish()
    assert done["text"] == live.text
    assert len(live.text.split()) == pytest.approx(len(speech) // 16000, abs=1)
    assert done["usage"]["audio_seconds"] == pytest.approx(len(speech) / 16000, abs=0.001)
    assert " ".join(e["text"] for e in live.events if e["type"] == "transcription.segment") == done["text"]


def test_a_commit_that_is_not_final_closes_the_utterance_and_the_stream_goes_on(server, speech):
    with server.socket() as live:
        live.send(pcm16(speech[:40000]))
        live.tell("input_audio_buffer.commit", final=False)
        assert live.until("transcription.segment")["text"] == "secret secret"
        live.send(pcm16(speech[:40000]))
        assert live.finish()["text"] == "secret secret secret secret"


@pytest.mark.parametrize("language", ["EN", "en-US", "en_gb", " en ", "zh-CN", "ZH-tw", "iw"])
def test_a_language_is_understood_as_people_write_it(server, speech, language):
    reply = server.post(audio=b64(pcm16(speech[:40000])), language=language).json()
    assert reply["language"] == {"iw": "he"}.get(language, language.strip()[:2].lower())


def test_a_streamed_file_is_json_lines_that_join_to_the_plain_reply(server, speech):
    audio = b64(saved(np.concatenate([speech, np.zeros(32000), speech]), "flac", "flac"))
    lines = [json.loads(line) for line in server.post(audio=audio, stream=True).text.splitlines()]
    plain = server.post(audio=audio).json()
    assert "".join(line["text"] for line in lines) == plain["text"] != ""
    assert lines[-1]["is_final"]
    assert lines[-1]["segments"] == plain["segments"]


def test_a_session_keeps_its_callers_audio_apart_and_repeats_a_repeated_chunk(server, speech):
    created = server.post("NEW_SESSION", requestType="NEW_SESSION")
    header = created.headers["X-Amzn-SageMaker-New-Session-Id"]
    assert header == created.headers["X-Amzn-SageMaker-Session-Id"]
    talker, silent, text = header.split("; Expires=")[0], server.new_session(), ""
    for number, start in enumerate(range(0, len(speech), 16000)):
        chunk = {"audio_chunk": b64(pcm16(speech[start : start + 16000])), "sequence": number}
        reply = server.post(talker, **chunk).json()
        assert server.post(talker, **chunk).json() == reply
        assert server.post(silent, audio_chunk=b64(bytes(32000))).json()["text"] == ""
        text += reply["text"]
    closed = server.post(talker, requestType="CLOSE")
    assert closed.headers["X-Amzn-SageMaker-Closed-Session-Id"] == talker
    assert (text + closed.json()["text"]).count("secret") == pytest.approx(len(speech) // 16000, abs=1)
    assert server.post(talker, audio_chunk="").json()["code"] == "session_not_found"
    assert server.post(silent, requestType="CLOSE").json()["text"] == ""


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        ("", "audio/wav", "empty"),
        ("not audio at all", "audio/mpeg", "could not be decoded"),
        ("#EXTM3U\n#EXTINF:1,\nother.wav\n", "audio/mpegurl", "could not be decoded"),
        ('{"audio": ', "application/json", "not valid JSON"),
        ("[" * 100_000, "application/json", "not valid JSON"),
        ("[]", "application/json", "JSON object"),
        ('{"audo": ""}', "application/json", "audo"),
        ('{"audio": ""}', "application/json", "empty"),
        ('{"audio": "no*base64"}', "application/json", "base64"),
        ('{"audio": 7}', "application/json", "base64"),
        ('{"audio": "AAAA", "language": "klingon"}', "application/json", "klingon"),
        ('{"audio": "AAAA", "sample_rate": 3}', "application/json", "sample_rate"),
        ('{"audio": "AAAA", "stream": "yes"}', "application/json", "true or false"),
        ('{"audio_chunk": "AAAA", "is_final": false}', "application/json", "NEW_SESSION"),
        ('{"requestType": "OPEN"}', "application/json", "NEW_SESSION or CLOSE"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, body, content_type, cause):
    reply = server.upload(body, content_type)
    assert (reply.status_code, reply.json()["code"]) == (400, "bad_request")
    assert cause in reply.json()["error"]


def test_half_a_surrogate_pair_in_a_prompt_is_not_a_server_fault(server, speech):
    body = json.dumps({"audio": b64(pcm16(speech[:32000])), "prompt": "cut \ud83d"})
    assert server.upload(body, "application/json").status_code in (200, 400)


def test_a_small_file_that_holds_too_much_audio_is_refused_whatever_its_header_says(server):
    data = bytearray(saved(np.zeros(16000 * 1900, np.float32), "flac", "flac"))
    data[22:26] = (16000).to_bytes(4, "big")  # FLAC's count of samples
    reply = server.upload(bytes(data), "audio/flac")
    assert len(data) < 2**20
    assert reply.status_code == 413
    assert "30 minutes" in reply.json()["error"]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("{", "not valid JSON"),
        (json.dumps({"type": APPEND, "audio": "%%"}), "base64"),
        (json.dumps({"type": "response.create"}), "response.create"),
        (json.dumps({"type": "session.update", "language": "xx"}), "xx"),
        (json.dumps({"type": "session.update", "encoding": "opus"}), "mulaw"),
    ],
)
def test_a_bad_event_is_answered_and_loses_no_audio(server, speech, frame, cause):
    with server.socket() as live:
        live.send(pcm16(speech[:20000]))
        live.send(frame)
        error = live.until("error")
        assert error["code"] == "bad_request"
        assert cause in error["error"]
        live.send(pcm16(speech[20000:40000]))
        assert live.finish()["text"] == "secret secret"


def test_with_streaming_off_only_whole_files_are_taken(serve, speech):
    server = serve(enable_streaming=False)
    with server.socket() as live:
        assert "ENABLE_STREAMING" in live.until("error")["error"]
    assert server.post("NEW_SESSION", requestType="NEW_SESSION").status_code == 400
    assert server.post(audio=b64(pcm16(speech))).json()["text"]

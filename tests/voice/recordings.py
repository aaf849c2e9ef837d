"""One recording, saved in the ways that people save it."""

import io

import av
import numpy as np
import soxr


def saved(audio, container, codec, rate=16000, layout="mono", **options):
    """With `layout="stereo"` the left channel is silent."""
    audio = soxr.resample(audio, 16000, rate).astype(np.float32)
    channels = np.stack([np.zeros_like(audio), audio]) if layout == "stereo" else audio[None]
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def likeness(heard, clean):
    """The correlation at the best alignment, since codecs add a delay."""
    size = len(heard) + len(clean)
    products = np.fft.irfft(np.fft.rfft(heard, size) * np.fft.rfft(clean, size).conj())
    return products.max() / (np.linalg.norm(heard) * np.linalg.norm(clean))


WAVS = {
    "8-bit": ("wav", "pcm_u8", 22050),
    "16-bit, 44.1 kHz, one silent channel": ("wav", "pcm_s16le", 44100, "stereo"),
    "24-bit, 96 kHz": ("wav", "pcm_s24le", 96000),
    "32-bit": ("wav", "pcm_s32le", 48000),
    "float": ("wav", "pcm_f32le", 11025),
    "double": ("wav", "pcm_f64le", 16000),
    "mu-law": ("wav", "pcm_mulaw", 8000),
    "A-law": ("wav", "pcm_alaw", 8000),
}
COMPRESSED = {
    "FLAC": ("flac", "flac", 48000, "stereo"),
    "MP3": ("mp3", "libmp3lame", 44100, "stereo"),
    "M4A": ("ipod", "aac", 44100),
    "AAC": ("adts", "aac", 48000),
    "Ogg": ("ogg", "libopus", 48000),
    "WebM": ("webm", "libopus", 48000),
}

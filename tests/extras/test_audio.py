"""Tests of speech from the Piper example, and of its transcription, through OpenAI's client."""

import io
import wave
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download

from tests.extras.model_files import PEER, write_model_file
from tests.serving import serving

PIPER = Path(__file__).parents[2] / "examples/piper_backend.py"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    voice, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    write_model_file(folder, "voice", voice, backend="piper", known_usecases=["tts"])
    write_model_file(folder, "ear", "base", backend="peer")
    with serving("--models-dir", folder, "--external-grpc-backends", f"piper:{PIPER},peer:{PEER}") as server:
        yield server


@pytest.fixture(scope="module")
def speech(server):
    return server.openai.audio.speech.create(
        model="voice", voice="alloy", input="Hello there. It is a fine day."
    )


def test_speech_is_a_playable_wav(speech):
    assert speech.response.headers["content-type"] == "audio/wav"
    with wave.open(io.BytesIO(speech.content)) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, 22050)
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    assert 1 < len(samples) / 22050 < 6
    loudness = np.abs(samples[: len(samples) // 1000 * 1000].astype(float)).reshape(-1, 1000).mean(1)
    assert loudness.max() > 2000 > 20 * loudness.min()  # Words and pauses, so neither silence nor noise.


def test_a_transcription_comes_in_each_format(server, speech):
    def transcribe(form):
        upload = ("../talk.wav", speech.content)
        return server.openai.audio.transcriptions.create(
            model="ear", file=upload, language="en", response_format=form
        )

    seconds = (len(speech.content) - 44) / 44100
    assert transcribe("json").text == transcribe("text") == "Heard en."
    assert transcribe("verbose_json").segments[0].end == pytest.approx(seconds)
    assert transcribe("vtt") == f"WEBVTT\n\n1\n00:00:00.000 --> 00:00:{seconds:06.3f}\nHeard en.\n"
    assert transcribe("srt").startswith("1\n00:00:00,000 --> 00:00:0")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"response_format": "mp3"}, "response_format"),
        ({"speed": 2}, "speed is not supported"),
        *(
            ({"voice": place}, "voice must be a name")
            for place in ("/home/me", "a/../../b", "~/me", "me.wav", "file://me", "C:\\me")
        ),
        ({"model": "ear", "voice": "v2/en_speaker_4"}, "peer has no TTS call"),
        ({"input": " "}, "text is empty"),
        ({"model": "ear"}, "peer has no TTS call"),
    ],
)
def test_speech_that_cannot_be_made_is_refused(server, change, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.audio.speech.create(**{"model": "voice", "voice": "", "input": "Hi"} | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"stream": True}, "stream is not supported"),
        ({"file": b""}, "not empty"),
        ({"model": "voice"}, "piper has no AudioTranscription call"),
    ],
)
def test_a_transcription_that_cannot_be_made_is_refused(server, change, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.audio.transcriptions.create(**{"model": "ear", "file": b"RIFF"} | change)

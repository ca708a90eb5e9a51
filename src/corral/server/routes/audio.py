"""OpenAI's routes under /v1/audio, which only an external backend can serve."""

from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import Field

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest, Unsupported
from corral.client import inputs
from corral.client.results import collect_speech, collect_transcription
from corral.core.errors import InvalidRequestError
from corral.core.events import Transcription
from corral.server.serving import Ready
from corral.server.sse import json_response

router = APIRouter(prefix="/v1/audio")


class SpeechRequest(ApiRequest):
    unsupported: ClassVar[Unsupported] = {"speed": (1,), "stream_format": ("audio",)}

    input: str
    voice: str = ""
    """A voice that the backend knows. The default is the model's `voice` setting."""
    language: str = ""
    instructions: str = ""
    response_format: Literal["wav"] = "wav"


class TranscriptionRequest(ApiRequest):
    unsupported: ClassVar[Unsupported] = {"stream": ("false",), "include[]": (), "chunking_strategy": ()}

    file: UploadFile
    language: str = ""
    prompt: str = ""
    temperature: float = Field(default=0, ge=0, le=1)
    translate: bool = False
    """Write the transcription in English."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(default=[], alias="timestamp_granularities[]")


@router.post("/speech")
async def speak(body: SpeechRequest, serving: Ready) -> Response:
    """Turn text into speech, as a WAV file."""
    model, request = (
        serving.model_name(body.model),
        inputs.speak(body.input, body.voice, body.language, body.instructions),
    )
    events = await serving.run(model, request, keep_alive=body.keep_alive)
    return Response(collect_speech(events), media_type="audio/wav")


@router.post("/transcriptions")
async def transcribe(
    body: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], serving: Ready
) -> Response:
    """Turn speech into text, or into subtitles."""
    options = body.model_dump(include={"language", "prompt", "temperature", "translate"})
    model, audio = serving.model_name(body.model), await body.file.read()
    request = inputs.transcribe(audio, options | {"filename": body.file.filename or ""})
    transcription = collect_transcription(await serving.run(model, request, keep_alive=body.keep_alive))
    match body.response_format:
        case "json":
            return json_response({"text": transcription.text})
        case "verbose_json":
            return json_response(_verbose(transcription))
        case "text":
            return PlainTextResponse(transcription.text)
    return PlainTextResponse(_subtitles(transcription, body.response_format))


def _verbose(transcription: Transcription) -> Json:
    segments = [
        {"id": index, "start": segment.start_seconds, "end": segment.end_seconds, "text": segment.text}
        for index, segment in enumerate(transcription.segments)
    ]
    seconds = transcription.seconds or max(
        (segment.end_seconds for segment in transcription.segments), default=0
    )
    return {
        "text": transcription.text,
        "language": transcription.language,
        "duration": seconds,
        "segments": segments,
    }


def _subtitles(transcription: Transcription, subtitle_format: str) -> str:
    if transcription.text.strip() and not transcription.segments:
        raise InvalidRequestError(
            f"This backend gives no times, so response_format cannot be {subtitle_format}. Use json."
        )
    cues = ["WEBVTT\n"] if subtitle_format == "vtt" else []
    for number, segment in enumerate(transcription.segments, 1):
        times = f"{_clock(segment.start_seconds)} --> {_clock(segment.end_seconds)}"
        cues.append(
            f"{number}\n{times if subtitle_format == 'vtt' else times.replace('.', ',')}\n{segment.text.strip()}\n"
        )
    return "\n".join(cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

"""An example of an external backend, which turns text into speech with a Piper voice.

It needs Corral's `grpc` extra and `pip install piper-tts`. Corral starts it when it is declared like this:

    corral serve --models-dir models --external-grpc-backends piper:examples/piper_backend.py
"""

import argparse
import wave
from concurrent.futures import ThreadPoolExecutor

import grpc
from piper import PiperVoice, SynthesisConfig

from corral.backends.external.protocol import messages, services


class Piper(services.BackendServicer):
    """The three RPCs that a speech backend needs. gRPC answers any other as unimplemented."""

    def Health(self, request, context):
        return messages.Reply(message=b"OK")

    def LoadModel(self, request, context):
        """Load a voice's .onnx file, which must have its .onnx.json beside it."""
        try:
            self.voice = PiperVoice.load(request.ModelFile)
        except Exception as error:
            return messages.Result(message=str(error))
        return messages.Result(success=True)

    def TTS(self, request, context):
        """Write the speech to the WAV file `request.dst`. `request.voice` chooses a speaker, if there are several."""
        speakers = self.voice.config.speaker_id_map
        if speakers and request.voice and request.voice not in speakers:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"The voices are {', '.join(speakers)}.")
        config = SynthesisConfig(speaker_id=speakers.get(request.voice))
        with wave.open(request.dst, "wb") as file:
            file.setparams((1, 2, self.voice.config.sample_rate, 0, "NONE", ""))
            for sentence in self.voice.synthesize(request.text, config):
                file.writeframes(sentence.audio_int16_bytes)
        return messages.Result(success=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--addr", default="127.0.0.1:50051")
    server = grpc.server(ThreadPoolExecutor(1))
    services.add_BackendServicer_to_server(Piper(), server)
    server.add_insecure_port(parser.parse_args().addr)
    server.start()
    server.wait_for_termination()

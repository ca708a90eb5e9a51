"""An external backend for the tests. The options of the model that it loads say how it behaves.

With `real` it runs the model, on an engine of its own. Otherwise its reply is the request that it got, as JSON.
"""

import argparse
import itertools
import json
import os
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict

import corral
from corral.backends.external.protocol import messages, services
from corral.core.events import Delta, Done
from corral.core.requests import Generate


def fields(message):
    return MessageToDict(message, preserving_proto_field_name=True)


class Peer(services.BackendServicer):
    loaded, call_numbers = None, itertools.count()
    unready_for = int(os.environ.get("PEER_UNREADY_FOR", 0))

    def Health(self, request, context):
        self.unready_for -= 1
        return messages.Reply(message=b"OK" if self.unready_for < 0 else b"warming up")

    def LoadModel(self, request, context):
        self.loaded, self.engine = request, corral.Engine(threads=1, context=512, cache_disk=0)
        if "crash" in request.Options:
            print("no CUDA here", flush=True)
            os._exit(3)
        if "hang" in request.Options:
            time.sleep(3600)
        if "real" in request.Options:
            self.engine.load(request.ModelFile)
        return messages.Result(success="refuse" not in request.Options, message="no such\nweights")

    def Predict(self, request, context):
        if request.Tools:
            name = json.loads(request.Tools)[0]["function"]["name"]
            pieces = [{"name": name, "arguments": '{"city": '}, {"arguments": '"Oslo"}'}]
            return messages.Reply(
                message=b"<call>", chat_deltas=[] if name == "silent" else [{"tool_calls": pieces}]
            )
        self._delay(request.Prompt)
        report = {"load": fields(self.loaded), "predict": fields(request), "pid": os.getpid()}
        report["call_number"] = next(self.call_numbers)
        report["metadata"] = dict(context.invocation_metadata())
        return messages.Reply(message=json.dumps(report, ensure_ascii=False).encode())

    def _delay(self, prompt):
        match prompt.split():
            case ["await", path]:
                while not Path(path).exists():
                    time.sleep(0.05)
            case ["compute", seconds]:
                until = time.monotonic() + float(seconds)
                while time.monotonic() < until:
                    pass

    def PredictStream(self, request, context):
        if "whole" in self.loaded.Options:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        if "real" in self.loaded.Options:
            yield from self._generate(request)
        elif request.Prompt == "die":
            yield messages.Reply(message=b"Goodb")
            time.sleep(0.1)
            os._exit(7)
        elif request.Prompt == "give up":
            yield messages.Reply(message=b"Once")
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        elif request.Prompt == "fail":
            raise RuntimeError("out of memory")
        else:
            yield from (
                messages.Reply(message=bytes([byte])) for byte in self.Predict(request, context).message
            )

    def _generate(self, request):
        names = {
            "Temperature": "temperature",
            "Seed": "seed",
            "IgnoreEOS": "ignore_eos",
            "Grammar": "grammar",
        }
        options = {name: getattr(request, field) for field, name in names.items()}
        options = corral.Options(max_tokens=request.Tokens or None, **options)
        with closing(
            self.engine.events(self.loaded.ModelFile, Generate([request.Prompt], options))
        ) as events:
            for event in events:
                if isinstance(event, Delta):
                    yield messages.Reply(message=event.text.encode())
                elif isinstance(event, Done):
                    usage = event.usage
                    yield messages.Reply(tokens=usage.completion_tokens, prompt_tokens=usage.prompt_tokens)

    def TokenizeString(self, request, context):
        return messages.TokenizationResponse(
            tokens=self.engine.tokenize(self.loaded.ModelFile, request.Prompt)
        )

    def Embedding(self, request, context):
        self._require(self.loaded.Embeddings, context)
        result = self.engine.embed(self.loaded.ModelFile, request.Embeddings, normalize=False)
        return messages.EmbeddingResult(
            embeddings=result.vectors[0], prompt_tokens=result.usage.prompt_tokens
        )

    def Rerank(self, request, context):
        self._require(self.loaded.Reranking, context)
        ranking = self.engine.rerank(self.loaded.ModelFile, request.query, request.documents)
        results = [{"index": one.index, "relevance_score": one.score} for one in ranking.results]
        return messages.RerankResult(results=results, usage={"total_tokens": ranking.usage.prompt_tokens})

    def AudioTranscription(self, request, context):
        self._require("real" not in self.loaded.Options, context)
        if request.prompt == "die":
            print(request.dst, flush=True)
            os._exit(7)
        with wave.open(request.dst) as file:
            end = 10**9 * file.getnframes() // file.getframerate()
        return messages.TranscriptResult(segments=[{"end": end, "text": f"Heard {request.language}."}])

    def _require(self, supported, context):
        if not supported:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--addr")
    server = grpc.server(ThreadPoolExecutor(2))
    services.add_BackendServicer_to_server(Peer(), server)
    server.add_insecure_port(parser.parse_args().addr)
    server.start()
    server.wait_for_termination()

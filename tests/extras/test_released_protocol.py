"""The part of the released surface that needs gRPC is still there."""

from importlib import import_module

MESSAGES = """
ChatDelta DocumentResult EmbeddingResult HealthMessage MemoryUsageData Message ModelOptions
PredictOptions Reply RerankRequest RerankResult Result StatusResponse TTSRequest TokenizationResponse
ToolCallDelta TranscriptRequest TranscriptResult TranscriptSegment Usage
"""
CALLS = """
AudioTranscription Embedding Health LoadModel Predict PredictStream Rerank Status TTS TokenizeString
"""


def test_localais_backends_find_its_names_of_the_embedding_layouts():
    messages = import_module("corral.backends.external.protocol").messages
    assert messages.EmbeddingResult(layout=messages.EMBEDDING_LAYOUT_FINAL).layout == 1
    assert messages.EMBEDDING_LAYOUT_PER_TOKEN == messages.EmbeddingResult.PER_TOKEN == 2


def test_localais_backends_find_the_fields_that_corral_itself_does_not_use():
    messages = import_module("corral.backends.external.protocol").messages
    assert messages.ModelOptions(GPUMemoryUtilization=0.5).SerializeToString()[:2] == b"\x95\x03"  # Field 50
    assert messages.TranscriptSegment(words=[messages.TranscriptWord(text="a")]).words[0].text == "a"


def test_a_backend_finds_the_names_that_were_released():
    # A string, so that a tool which rewrites imports cannot move the path along with the code.
    protocol = import_module("corral.backends.external.protocol")
    wanted = [
        (protocol, "MESSAGE_BYTES"),
        (protocol.messages, MESSAGES),
        (protocol.services, "BackendServicer BackendStub add_BackendServicer_to_server"),
        (protocol.services.BackendServicer, CALLS),
    ]
    assert not [name for owner, names in wanted for name in names.split() if not hasattr(owner, name)]

"""Images in prompts: loading, decoding, caching, and the logits that they lead to."""

import base64
import ctypes
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

import corral
from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.chat.images import load
from corral.chat.images.encoder import decode_image
from corral.chat.images.processor import ImageProcessor
from corral.client.inputs import conversation
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.core.errors import InvalidRequestError, ModelError
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.mtmd import Projector
from corral.llama.params import ContextSize
from tests import multimodal
from tests.engine.test_reuse_is_exact import TOLERANCE
from tests.engine.traffic import Traffic, text, tight_config
from tests.multimodal import noise, saved
from tests.processes import eventually

FETCHING = Settings(fetch_images=True, image_bytes=10_000)


@pytest.fixture(scope="module")
def projectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    return {kind: multimodal.write_projector(folder / f"{kind}.gguf", kind) for kind in multimodal.PROJECTORS}


@pytest.fixture(scope="module")
def model(dense):
    return Model(dense)


def image_processor(model, mmproj):
    return ImageProcessor(
        model, LoadSpec([model.path], "chat", None, model.path.parent, Settings(mmproj=mmproj), mmproj)
    )


def logprobs_by_mtmds_helper(model, mmproj, before, file, after):
    """Compute reference logprobs with libmtmd's own helper, which is given the file and does all the rest."""
    projector = Projector(mmproj, model)._handle
    buffer = (ctypes.c_uint8 * len(file)).from_buffer_copy(file)
    part = ctypes.pointer(
        mtmd.mtmd_input_part(
            bitmap=mtmd.mtmd_helper_bitmap_init_from_buf(projector, buffer, len(file), False)
        )
    )
    chunks, end = mtmd.mtmd_input_chunks_init(), llama_cpp.llama_pos()
    assert not mtmd.mtmd_tokenize_from_parts(projector, chunks, (type(part) * 1)(part), 1, False)
    with closing(Context(model, ContextSize(256, 1, 128, 128, 1))) as context:
        context.add(0, 0, before, outputs=0)
        context.decode()
        assert not mtmd.mtmd_helper_eval_chunks(
            projector, context.handle, chunks, len(before), 0, 128, False, end
        )
        context.add(0, end.value, after, outputs=1)
        logits = context.decode()[0]
        return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize(
    ("kind", "mrope", "projector"),
    [
        ("dense", False, "qwen2vl_merger"),
        ("window", False, "gemma3"),
        ("hybrid", False, "gemma3"),
        ("dense", True, "qwen2vl_merger"),
        ("hybrid", True, "qwen2vl_merger"),
    ],
)
def test_logits_are_those_of_mtmds_own_helper(kind, mrope, projector, projectors, tiny_models, tmp_path):
    path = multimodal.write_mrope_model(tmp_path / "mrope.gguf", kind) if mrope else tiny_models[kind]
    model, limits = Model(path), tight_config(kind, None)
    processor, before, after = image_processor(model, projectors[projector]), text(7), text(2, seed=1)
    size = context_size_of(limits, threads=1)
    results = []
    with closing(Context(model, size)) as context:
        traffic = Traffic(context, limits, model.vocab)
        for file in (noise(0), noise(1)):
            tokens, images = processor.tokenize(file)
            placed = {len(before) + index: image for index, image in images.items()}
            top = traffic.ask(before + tokens + after, images=placed, logprobs=20).choices[0].logprobs[0].top
            results.append(
                expected := logprobs_by_mtmds_helper(model, projectors[projector], before, file, after)
            )
            assert [one.logprob for one in top] == pytest.approx(
                expected[[one.token for one in top]], abs=TOLERANCE / 3
            )
    assert np.abs(results[0] - results[1]).max() > 3 * TOLERANCE


def test_an_image_is_known_by_its_content_its_projector_and_its_cache_salt(model, projectors, tmp_path):
    processor = image_processor(model, projectors["gemma3"])
    tokens, images = processor.tokenize(noise())
    assert sum(token < 0 for token in tokens) == next(iter(images.values())).grid.cells == 16
    assert (
        image_processor(model, projectors["gemma3"]).tokenize(
            f"data:;base64,{base64.b64encode(noise()).decode()}"
        )[0]
        == tokens
    )
    another = image_processor(model, multimodal.write_projector(tmp_path / "another.gguf", seed=1))
    for other, _ in (
        processor.tokenize(noise(1)),
        processor.tokenize(noise(), "tenant"),
        another.tokenize(noise()),
    ):
        assert all(token >= 0 for token in set(other) & set(tokens))


def test_a_known_image_is_neither_decoded_nor_encoded_again(model, projectors, monkeypatch):
    processor = image_processor(model, projectors["gemma3"])

    def embeddings(seed):
        (image,) = processor.tokenize(noise(seed))[1].values()
        return image.encode().result()

    for seed in range(5):
        processor.tokenize(noise(seed))
    first = [embeddings(seed) for seed in range(5)]
    monkeypatch.delattr("corral.chat.images.encoder.decode_image")
    assert all(embeddings(seed) is rows for seed, rows in enumerate(first))


@pytest.mark.parametrize("size", [(1, 1), (200, 1), (1, 200), (900, 700)])
@pytest.mark.parametrize("projector", multimodal.PROJECTORS)
def test_pictures_of_any_shape_are_encoded(size, projector, model, projectors):
    (image,) = (
        image_processor(model, projectors[projector]).tokenize(saved(Image.new("RGB", size)))[1].values()
    )
    assert len(image.encode().result()) == image.grid.cells


def test_an_image_that_is_not_causal_must_stay_within_the_token_budget(model, projectors, monkeypatch):
    monkeypatch.setattr(model, "token_budget", 15)
    with pytest.raises(InvalidRequestError, match="16 tokens at once, but a step has only 15"):
        image_processor(model, projectors["gemma3"]).tokenize(noise())
    monkeypatch.setattr(mtmd, "mtmd_decode_use_non_causal", lambda *_: True)
    (image,) = (
        image_processor(model, projectors["qwen2vl_merger"]).tokenize(noise(size=(400, 300)))[1].values()
    )
    assert 8 <= image.grid.cells <= 15


def test_a_model_without_a_projector_says_that_it_cannot_see(model):
    with pytest.raises(InvalidRequestError, match=r"cannot see.*mmproj"):
        image_processor(model, None).tokenize(noise())


def test_a_file_that_is_no_projector_is_refused(model, dense):
    with pytest.raises(ModelError, match="is no projector for"):
        image_processor(model, dense)


def test_a_model_loads_without_an_unusable_projector_that_only_lies_beside_it(model, dense, caplog):
    assert not ImageProcessor(
        model, LoadSpec([model.path], "chat", None, dense.parent, Settings(), dense)
    ).supports_images
    assert "is no projector for" in caplog.text


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_the_usual_formats_are_read(format):
    picture = decode_image(saved(Image.new("RGB", (6, 4), "red"), format), 24)
    assert (picture.mode, picture.size) == ("RGB", (6, 4))
    assert picture.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_image(saved(Image.new("RGB", (6, 4)), "JPEG", exif=exif), 99).size == (4, 6)


@pytest.mark.parametrize(
    ("file", "color"),
    [
        (saved(Image.new("RGBA", (2, 2))), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (0, 127))), (128, 128, 128)),
        (saved(Image.new("P", (2, 2)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (2, 2), 0x4000)), (64, 64, 64)),
        (saved(Image.new("CMYK", (2, 2), (0, 0, 0, 255)), "JPEG"), (0, 0, 0)),
    ],
    ids=["clear", "half clear", "palette", "16 bits", "CMYK"],
)
def test_every_mode_gives_the_color_that_a_person_sees(file, color):
    assert decode_image(file, 99).getpixel((0, 0)) == color


def given_in_python(picture):
    (message,) = conversation([{"role": "user", "content": [picture]}])
    return decode_image(message["content"][0]["image"], 99)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "YCbCr", "HSV"])
def test_a_pillow_image_of_any_mode_keeps_its_color(mode):
    picture = given_in_python(Image.new("RGB", (2, 2), "red").convert(mode))
    assert picture.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)


def test_a_pillow_image_is_turned_upright_or_refused_like_its_file():
    exif = Image.Exif()
    exif[0x0112] = 6
    photograph = saved(Image.new("RGB", (6, 4)), "JPEG", exif=exif)
    assert given_in_python(Image.open(io.BytesIO(photograph))).size == (4, 6)
    with pytest.raises(InvalidRequestError, match="truncated"):
        given_in_python(Image.open(io.BytesIO(noise()[:200])))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a PNG"),
        (saved(Image.new("RGB", (2, 2)), "TIFF"), "not a PNG"),
        (noise()[:200], "damaged"),
        (noise(size=(50, 41)), "50x41 pixels, more than the 2000"),
        (noise(size=(201, 1)), "times as long"),
    ],
    ids=["empty", "TIFF", "cut short", "large", "thin"],
)
def test_a_bad_file_is_refused_with_the_reason(file, message):
    with pytest.raises(InvalidRequestError, match=message):
        decode_image(file, 2000)


@pytest.mark.parametrize("url", ["data:image/png;base64,+/8=", " DATA:image/jpg;BASE64,-_\n8"])
def test_data_urls_are_read_as_clients_write_them(url):
    assert load.read(url, Settings()) == b"\xfb\xff"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (bytes(10_001), "larger than the 10000 bytes"),
        ("data:image/png;base64,é!", "not base64"),
        ("data:image/svg+xml,<svg/>", "not base64"),
        (__file__, "must be a data: URL"),
        (f"file://{__file__}", "must be a data: URL"),
        ("http://", "could not be fetched"),
    ],
    ids=["large", "garbled", "text", "path", "file", "no host"],
)
def test_a_bad_source_is_refused_with_the_reason(source, message):
    with pytest.raises(InvalidRequestError, match=message):
        load.read(source, FETCHING)


class Site(BaseHTTPRequestHandler):
    """Serves an image, or misbehaves in the way that the path names."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.path = self.path.partition("?")[0]
        if self.path == "/picture":
            self.server.answering.wait()
        target = {"/moved": "/cat", "/loop": "/loop", "/local": f"file://{__file__}"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/gone" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write({"/huge": bytes(10**7), "/picture": noise()}.get(self.path, b"cat"))
            while self.path == "/slow" and not self.server.closing.wait(0.02):
                self.wfile.write(b".")

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.closing, server.url = (
            [],
            threading.Event(),
            f"http://127.0.0.1:{server.server_port}",
        )
        server.answering = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.answering.set()
        server.shutdown()


def test_a_url_is_fetched_only_if_the_operator_allows_it(site):
    with pytest.raises(InvalidRequestError, match="--fetch-images"):
        load.read(f"{site.url}/moved", Settings())
    assert not site.asked
    assert load.read(f"{site.url}/moved", FETCHING) == b"cat"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone", "answered 404"),
        ("loop", "redirects more than 3"),
        ("local", "could not be fetched"),
        ("huge", "larger than"),
        ("slow", "took more than"),
    ],
)
def test_a_fetch_is_bounded(path, message, site, monkeypatch):
    if path == "slow":
        monkeypatch.setattr(load, "_FETCH_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InvalidRequestError, match=message):
        load.read(f"{site.url}/{path}", FETCHING)


@pytest.fixture
def fetching(site, projectors):
    with corral.Engine(mmproj=projectors["gemma3"], fetch_images=True, context=512, threads=1) as engine:
        yield engine


def test_requests_that_wait_for_a_url_hold_up_no_others(site, fetching, dense):
    question = [{"role": "user", "content": [{"image": f"{site.url}/picture"}, "What?"]}]
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(fetching.chat, dense, question, max_tokens=1) for _ in range(3)]
        assert eventually(lambda: len(site.asked) == 3)
        assert fetching.chat(dense, "Hi", max_tokens=1).usage.completion_tokens == 1
        site.answering.set()
        assert [reply.result().usage.completion_tokens for reply in waiting] == [1, 1, 1]


def test_a_conversation_that_is_truncated_fetches_its_image_once(site, fetching, dense):
    site.answering.set()
    earlier = [{"role": role, "content": "x" * 50} for role in ("user", "assistant")] * 8
    question = {"role": "user", "content": [{"image": f"{site.url}/picture"}, "What?"]}
    assert "was cut" in fetching.chat(dense, [*earlier, question], truncate=True, max_tokens=1).warning
    assert site.asked == ["/picture"]


def test_a_requests_downloads_share_one_limit_and_the_oldest_give_way(site, projectors, dense):
    def message(*names):
        return {
            "role": "user",
            "content": [*({"image": f"{site.url}/picture?{name}"} for name in names), "What?"],
        }

    def ask(*messages):
        site.asked.clear()
        return engine.chat(dense, messages, max_tokens=1)

    site.answering.set()
    settings = {"mmproj": projectors["gemma3"], "fetch_images": True, "fetch_bytes": 2 * len(noise())}
    with corral.Engine(**settings, context=512, threads=1) as engine:
        for names in ("abc", "aaa"):
            with pytest.raises(InvalidRequestError, match="--fetch-bytes"):
                ask(message(*names))
        assert ask(message(*"ab")).warning is None
        assert "'image'" in ask(*map(message, "abcd")).warning
        assert site.asked == ["/picture?d", "/picture?c"]


def test_a_chat_with_an_image_is_reused_after_a_restart(projectors, tmp_path):
    path = multimodal.write_mrope_model(tmp_path / "mrope.gguf")

    def ask(engine, file, question):
        # Penalties and speculative decoding read the prompt's tokens, and must cope with an image's negative ids.
        content = ["Look:", file, question]
        return engine.chat(
            path,
            [{"role": "user", "content": content}],
            max_tokens=20,
            seed=1,
            repeat_penalty=1.3,
            dry_multiplier=1,
        )

    def new_engine():
        return corral.Engine(home=tmp_path, mmproj=projectors["qwen2vl_merger"], context=512, threads=1)

    with new_engine() as engine:
        cold = ask(engine, noise(), "What?")
        assert ask(engine, noise(1), "What?").usage.cached_tokens < cold.usage.prompt_tokens - 24
        with pytest.raises(InvalidRequestError, match="damaged"):
            ask(engine, noise()[:200], "What?")
    with new_engine() as engine:
        warm = ask(engine, noise(), "What?")
    assert warm.usage.cached_tokens == warm.usage.prompt_tokens - 1
    assert warm.text == cold.text

"""`run_batch` and `corral batch`: input formats, invalid rows, resuming and prefix reuse."""

import json
import subprocess

import pytest

import corral
from tests.processes import eventually
from tests.serving import CORRAL


def row(custom_id, content="hi", url="/v1/chat/completions", **body):
    body = {"messages": [{"role": "user", "content": content}], "choices": [f"for {custom_id}"]} | body
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(engine, dense, source, target):
    def run(*lines, model=dense, encoding="utf-8", newline="\n"):
        source.write_bytes(newline.join(lines).encode(encoding, "surrogateescape"))
        return corral.run_batch(engine, source, target, model=model, progress=False)

    return run


def results(target):
    return [json.loads(line) for line in target.read_text().splitlines()]


def content_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


def answers(target):
    return sorted((one["custom_id"], content_of(one)) for one in results(target))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")]
)
def test_files_as_people_save_them(run, target, encoding, newline):
    assert run(row("é\u2028"), row("b"), encoding=encoding, newline=newline) == corral.BatchResult(2, 0, 0)
    assert answers(target) == [("b", "for b"), ("é\u2028", "for é\u2028")]


def test_a_responses_row(run, target):
    run(row("r", url="/v1/responses", instructions="Be brief.", input="hi"))
    body = results(target)[0]["response"]["body"]
    assert (body["output"][0]["content"][0]["text"], body["store"]) == ("for r", False)


def test_every_route_with_each_rows_own_model(run, target, dense, embedder, reranker):
    lines = [
        row("c", url="/v1/completions", model=str(dense), prompt="a", stream=True),
        row("e", url="/v1/embeddings", model=str(embedder), input="a"),
        row("r", url="/v1/rerank", model=str(reranker), query="a", documents=["b"]),
        row("missing", model="nothing"),
        row("unnamed"),
    ]
    assert run(*lines, model=None).failed == 2
    responses = {one["custom_id"]: one["response"] for one in results(target)}
    assert responses["c"]["body"]["choices"][0]["text"] == "for c"
    assert len(responses["e"]["body"]["data"][0]["embedding"]) == 384
    assert responses["r"]["body"]["results"][0]["index"] == 0
    assert (responses["missing"]["status_code"], responses["unnamed"]["status_code"]) == (404, 400)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "Line 2: it is not JSON"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"custom_id": "caf\udce9"}', "not UTF-8"),
        ('{"url": "/v1/completions", "body": {}}', "needs a custom_id"),
        ('{"custom_id": "x", "url": "/v1/completions"}', "needs a body"),
        (row("a", "again"), "also that of line 1"),
        (row("x", url="/v1/images"), "url must be one of"),
        (row("x", temperature="hot"), "temperature"),
        (row("x", "x" * 3000), "context_length_exceeded"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_line_fails_alone(run, target, line, cause):
    assert run(row("a"), line, row("b")) == corral.BatchResult(answered=2, failed=1, resumed=0)
    assert cause in target.read_text()


def test_a_second_run_retries_only_what_failed(run, target):
    run(row("a"), "{oops", row("b"))
    kept = [line for line in target.read_text().splitlines() if "invalid_line" not in line]
    with target.open("a") as file:
        file.write('{"id": "batch_req_v1_torn", "cus\0\0')
    assert run(
        json.dumps(json.loads(row("b")), sort_keys=True), row("fixed"), row("a")
    ) == corral.BatchResult(answered=3, failed=0, resumed=2)
    assert target.read_text().splitlines()[:2] == kept
    assert answers(target) == [("a", "for a"), ("b", "for b"), ("fixed", "for fixed")]


def test_an_output_of_format_1_resumes(run, target):
    row_id = "batch_req_v1_2d57eb99af347c940be303acf1d57b8b"
    target.write_text(json.dumps({"id": row_id, "custom_id": "a", "response": {"status_code": 200}}) + "\n")
    assert run(row("a", model="m"), model=None).resumed == 1


@pytest.mark.parametrize("content", ["my notes", '{"id": 1}\n', None])
def test_an_output_that_is_not_this_batchs_is_left_whole(run, target, content):
    if content:
        target.write_text(content)
    else:
        run(row("a", "another question"))
    before = target.read_bytes()
    with pytest.raises(corral.InvalidRequestError, match=r"Line 1 of .*Name another output file"):
        run(row("a"))
    assert target.read_bytes() == before
    assert sorted(path.name for path in target.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_mistaken_paths(engine, source, target):
    with pytest.raises(corral.InvalidRequestError, match="No such file"):
        corral.run_batch(engine, source, target)
    source.write_text(row("a"))
    with pytest.raises(corral.InvalidRequestError, match="is the input too"):
        corral.run_batch(engine, source, source)
    with pytest.raises(corral.ModelNotFoundError):
        corral.run_batch(engine, source, target, model="nothing")


# Rows in flight reach the model in any order, so in a KV cache with room for one prefix, a late row would
# evict the next prefix.
@pytest.mark.parametrize(
    ("in_flight", "kv_tokens"), [(1, 512), (40, 4096)], ids=["one at a time", "all at once"]
)
def test_interleaved_prefixes_are_computed_once(dense, source, target, monkeypatch, in_flight, kv_tokens):
    monkeypatch.setattr("corral.client.bulk._ROWS_IN_FLIGHT", in_flight)
    source.write_text("\n".join(row(str(i), f"{'wxyz'[i % 4] * 300} {i}") for i in range(40)))
    with corral.Engine(threads=1, kv_tokens=kv_tokens, cache_ram=0, cache_disk=0) as engine:
        corral.run_batch(engine, source, target, model=dense, progress=False)
    usages = [one["response"]["body"]["usage"] for one in results(target)]
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] < 300 for usage in usages) == 4


def test_after_kills_no_row_is_lost_or_repeated(dense, source, target):
    source.write_text("\n".join(row(f"{i:04}") for i in range(3000)))
    command = [*CORRAL, "batch", source, target, "--model", dense, "--threads", "1"]
    for size in (20_000, 200_000):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            assert eventually(lambda size=size: target.exists() and target.stat().st_size > size)
            process.kill()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "3000 answered (" in done.stderr
    assert answers(target) == [(f"{i:04}", f"for {i:04}") for i in range(3000)]


def test_limit_and_overwrite(engine, dense, run, source, target):
    run(row("a"), row("b"), row("c"))
    result = corral.run_batch(engine, source, target, model=dense, limit=2, overwrite=True, progress=False)
    assert (result.resumed, {line["custom_id"] for line in results(target)}) == (0, {"a", "b"})

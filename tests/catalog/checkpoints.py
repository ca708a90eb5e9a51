"""Tiny random checkpoints, saved by transformers itself."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

AWKWARD_TEXTS = [
    "Hello world, it's 12345678 o'clock; THEY'LL pay $1,000.50!",
    "  two leading spaces,   three inside and one after ",
    "lines\n\n\nand\ttabs\r\n \n  indented(x_1)\n",
    "naïve café Über Straße, Привет, 你好世界, こんにちは 🦙👩‍👩‍👧",
    "a",
    "",
]
TEMPLATE = "{% for message in messages %}<|turn|>{{ message.content }}<|stop|>{% endfor %}"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>", "<|stop|>"]
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}


def byte_level_tokenizer(pattern=WORDS % "", ignore_merges=False, add_bos=False):
    """A byte-level BPE tokenizer whose merges cross every word boundary, so that any wrong split shows."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(AWKWARD_TEXTS, trainer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def sentencepiece_model():
    """A vocabulary and merges like Llama 2's: spaces are escaped, and newlines and rare characters are bytes."""
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    lines = [
        line
        for text in AWKWARD_TEXTS
        for line in text.encode("latin-1", "ignore").decode("latin-1").split("\n")
    ]
    learner.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=150, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    texts = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    return {text: id for id, text in enumerate(texts)}, [tuple(pair) for pair in learned["merges"]]


def llama2_tokenizer(**settings):
    vocabulary, merges = sentencepiece_model()
    return transformers.LlamaTokenizer(
        vocabulary, merges, add_bos_token=True, extra_special_tokens=SPECIALS[3:], **settings
    )


def prepending_tokenizer():
    """The tokenizer.json that Llama 2 was published with."""
    tokenizer = Tokenizer(models.BPE(*sentencepiece_model(), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def wordpiece_tokenizer(**settings):
    letters = sorted(set("".join(AWKWARD_TEXTS) + "".join(AWKWARD_TEXTS).lower()) - set(" \n\r\t世"))
    texts = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Hello", "hello", "##ing", *letters]
    texts += [f"##{letter}" for letter in letters]
    return transformers.BertTokenizer({text: id for id, text in enumerate(texts)}, **settings)


def white_space_map():
    """SentencePiece's compiled map of characters: a double-array trie that turns tabs and line ends into a space."""
    units = np.zeros(1024, "<u4")
    units[0] = 256 << 10
    for byte in b"\t\n\r":
        units[256 + byte], units[512 + byte] = byte | 1 << 8 | 768 << 10, 1 << 31
    return units.nbytes.to_bytes(4, "little") + units.tobytes() + b" \0"


def unigram_tokenizer():
    """A tokenizer like XLM-R's."""
    words = [f"▁{word}" for word in " ".join(AWKWARD_TEXTS).replace("世", "").split()]
    pieces = {word[at : at + size] for word in words for size in (1, 2) for at in range(len(word))}
    scores = np.random.default_rng(0).uniform(-5, -2, len(pieces)).tolist()
    specials = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    vocabulary = [*specials, *zip(sorted(pieces), scores, strict=True)]
    return transformers.XLMRobertaTokenizer(vocabulary, _spm_precompiled_charsmap=white_space_map())


def save_checkpoint(
    folder, kind="LlamaForCausalLM", tokenizer=None, dtype=torch.float32, shard="1GB", **settings
):
    model_class = getattr(transformers, kind)
    if kind.startswith("XLMRoberta"):
        tokenizer, settings = unigram_tokenizer(), {"type_vocab_size": 1, **settings}
    elif not kind.startswith(("Bert", "GPT2")):
        settings = {"num_key_value_heads": 2, **settings}
    if kind.startswith("Bert"):
        tokenizer = tokenizer or wordpiece_tokenizer()
    else:
        settings = {"bos_token_id": 1, "eos_token_id": 2, **settings}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**{**SIZES, **settings}))
    # Freshly made, biases are 0, norms are 1 and attention is flat, which would hide most mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def add_modules(folder, *modules, **pooling):
    """Add sentence-transformers' modules.json and pooling config to a checkpoint."""
    listed = [{"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    edit_json(folder / "1_Pooling/config.json", **pooling)

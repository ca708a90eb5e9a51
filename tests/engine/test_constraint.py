import numpy as np
import pytest

from corral import InvalidRequestError, Options
from corral.engine.constraint import Constraint
from tests import tiny


def accepts(vocab, text, **options):
    constraint = Constraint.compile(Options(**options), vocab)
    for token in [*vocab.encode(text.replace(" ", "▁")), tiny.IM_END]:
        logits = np.zeros(vocab.size, np.float32)
        constraint.mask(logits)
        if logits[token] != 0:
            return False
        constraint.accept(token)
    return True


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "ye", "yesno"]),
        ('root ::= [a-z]+ "s"', ["cats", "ss"], ["s", "cat"]),
        (r'root ::= "\u00e9\x41\U0001F9A9\n\"\\\[\]"', ['éA🦩\n"\\[]'], ["é"]),
        (r'root ::= [^"\\\x00-\x1F]{2,3}', ["é/", "abc"], ["a", 'a"', "a\n", "abcd"]),
        (r"root ::= [-+&&~/[\]^]+ [a-]", ["-+&~/[]^a", "+-"], [",a"]),
        ("root ::= . . ", ["a\n"], ["a"]),
        ('root ::= "(" root ")" | ""', ["", "(())"], ["(()"]),
        (
            '# note\nroot ::= start Start a-b a_b\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\na_b ::= "4"',
            ["1234"],
            ["1134"],
        ),
        ('root ::= "a"? "b"* "c"{2} "d"{1,} "e"{0}', ["ccd", "abbccdd"], ["cd", "ccde"]),
        ('root ::= item ("," item)*\r\nitem ::= [0-9]+ | "[" root "]"\r\n', ["1,[22,3]"], ["1,", "[]"]),
    ],
)
def test_gbnf(vocab, grammar, good, bad):
    assert [text for text in good + bad if accepts(vocab, text, grammar=grammar)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= (", r"Expected '\)'"),
        ('start ::= "a"', "no rule 'root'"),
        ("root ::= other", "no rule 'other'"),
        ('root ::= "a', "end of input"),
        ("root ::= [z-a]", "cannot be enforced"),
        ("root ::= " + "(" * 5000, "not valid GBNF"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(vocab, grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Constraint.compile(Options(grammar=grammar), vocab)

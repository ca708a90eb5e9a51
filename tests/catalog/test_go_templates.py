"""Go's template language. Where Go has the functions, the expected texts are what its `text/template` writes."""

from datetime import datetime
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.catalog.templates import go
from corral.catalog.templates.go import MACROS, GoTemplate
from corral.core.errors import InvalidRequestError, ModelError
from tests.catalog.rendering import render

DATA = {
    "text": "héllo",
    "empty": "",
    "list": ["a", "b", "c"],
    "none": [],
    "map": {"z": 1, "Y": "<y>"},
    "on": True,
}
FIELDS = [name.capitalize() for name in DATA]

BUILT_IN = [
    ("a \n {{- .Text -}} \n b {{ .Empty }} \n", "ahéllob  \n"),
    ("  {{ if .On }}\n  x\n  {{ end }}\n", "  \n  x\n  \n"),
    ("a {{/* }} */}} b {{- /* c\n */ -}} c", "a  bc"),
    ("{{-3}} {{ 1.5 }} {{ true }} {{ .List }} {{ .None }}", "-3 1.5 true [a b c] []"),
    ('{{ "}}\\n\\u00e9é\\"" }}{{ `\\n{{` }}', '}}\néé"\\n{{'),
    ("{{ if .Empty }}1{{ else if .None }}2{{ else if .Text }}3{{ else }}4{{ end }}", "3"),
    (
        "{{ with .Map }}{{ .z }}{{ $.Text }}{{ end }}{{ with $x := .Empty }}1{{ else }}{{ .Text }}{{ end }}",
        "1héllohéllo",
    ),
    ("{{ range $i, $x := .List }}{{ if $i }},{{ end }}{{ $i }}{{ $x }}{{ . }}{{ end }}", "0aa,1bb,2cc"),
    (
        "{{ range $k, $v := .Map }}{{ $k }}={{ $v }};{{ end }}{{ range $v := .Map }}{{ $v }}{{ end }}",
        "Y=<y>;z=1;<y>1",
    ),
    ("{{ range .None }}1{{ else }}{{ .Text }}{{ end }}{{ range 3 }}{{ . }}{{ end }}", "héllo012"),
    ("{{ range .List }}{{ . }}{{ break }}{{ else }}none{{ end }}", "a"),
    ('{{ range .List }}{{ if eq . "b" }}{{ continue }}{{ end }}{{ . }}{{ end }}', "ac"),
    ("{{ range $a := .List }}{{ range $i, $_ := $.List }}{{ $i }}{{ end }}{{ $a }}{{ end }}", "012a012b012c"),
    ("{{ $n := -1 }}{{ range $i, $_ := .List }}{{ $n = $i }}{{ end }}{{ $n }}", "2"),
    ("{{ $x := 1 }}{{ if .On }}{{ $x := 2 }}{{ $x }}{{ end }}{{ $x }}", "21"),
    ('{{ or .Empty "x" }}{{ and .Text 0 }}{{ not .Empty }}{{ and .None (index .None 5) }}', "x0true[]"),
    (
        '{{ eq .Text "a" "héllo" }} {{ ne 1 1 }} {{ lt 1 2 }} {{ le 2 2 }} {{ gt 1 2 }} {{ ge 1 2 }}',
        "true false true true false false",
    ),
    (
        "{{ len .Text }} {{ len (slice .List 1) }} {{ slice .Text 1 4 }} {{ .List | len | eq 3 }}",
        "6 2 él true",
    ),
    ('{{ index .List 1 }}{{ index .Map "z" }}{{ (index $ "map").z }}', "b11"),
    (
        '{{ print "a" 1 2 "b" }}{{ println 1 "c" }}{{ printf "%s=%d %q %v%%" .Text 3 "x" true }}',
        'a1 2b1 c\nhéllo=3 "x" true%',
    ),
    (
        "{% if x %}{# c #} {{ `{{ 7 * 7 }}` }} {% endraw %}\"'\\",
        "{% if x %}{# c #} {{ 7 * 7 }} {% endraw %}\"'\\",
    ),
    (
        "{{ with .Empty }}1{{ else with .None }}2{{ else with $x := .Text }}{{ . }}{{ $x }}{{ end }}!",
        "héllohéllo!",
    ),
    ("{{ with .Empty }}1{{ else with .None }}2{{ else }}{{ .Text }}{{ end }}", "héllo"),
    ("{{ if .Empty }}1{{ else if $n := len .None }}2{{ else if .On }}{{ $n }}{{ end }}", "0"),
    (
        '{{ define "item" }}<{{ . }}{{ $ }}>{{ end }}{{ range .List }}{{ template "item" . }}{{ end }}',
        "<aa><bb><cc>",
    ),
    ('{{ template `late` .Map }} {{- define "late" -}} {{ .z }} {{- end }}', "1"),
    ('{{ define "x" }}{{ if . }}some{{ else }}none{{ end }}{{ end }}{{ template "x" }}', "none"),
    (
        '{{ define "r" }}{{ $x := index . 0 }}{{ with slice . 1 }}{{ template "r" . }}{{ end }}{{ $x }}{{ end }}'
        '{{ template "r" .List }}',
        "cba",
    ),
    ('{{ if .On }}{{ block "b" .Text | len }}[{{ . }}]{{ end }}{{ end }}{{ template "b" 1 }}', "[6][1]"),
    ('{{ block "b" . }} {{ end }}{{ define "b" }}1{{ end }}{{ define "b" }}{{/* c */}}{{ end }}', "1"),
    ('{{ if .Empty }}{{ template "missing" }}{{ end }}a', "a"),
    (
        "{{ with $x := .Text }}{{ $x = 1 }}{{ . }}{{ end }}{{ range $x := .List }}{{ $x = 1 }}{{ . }}{{ end }}",
        "hélloabc",
    ),
    ("{{ $i := 0 }}{{ $x := 0 }}{{ range $i, $x = .List }}{{ end }}{{ $i }}{{ $x }}", "2c"),
    ("{{ $x := 0 }}{{ if .Empty }}{{ else if $x = .Text }}{{ end }}{{ $x }}", "héllo"),
    ('{{ "\\101\\U0001F600\\xc3\\xa9\\\\x41" }}{{ `a\r\nb` }}', "A😀é\\x41a\nb"),
    ('{{ printf "%02d|%-3s|%.2f|%t" 1 "a" 1.5 true }}', "01|a  |1.50|true"),
]
SPRIG = [
    ("{{ toJson .Map }} {{ json .Map }}", r'{"Y":"\u003cy\u003e","z":1} {"z":1,"Y":"\u003cy\u003e"}'),
    ("{{ add 1 2 3 }}{{ sub 5 1 }}{{ mul 2 3 }}{{ add1 1 }}{{ mod 5 2 }}", "64621"),
    ('{{ " a " | trim | upper }}{{ .Empty | default "d" }}{{ join "-" .List }}', "Ada-b-c"),
    (
        '{{ contains "ll" .Text }} {{ hasPrefix "x" .Text }} {{ .Text | trimSuffix "lo" | replace "h" "j" }}',
        "true false jél",
    ),
]


def run(text):
    return render(
        MACROS + go.macro("main", GoTemplate(text, "t.tmpl"), FIELDS) + "{{ main(data) }}", data=DATA
    )


@pytest.mark.parametrize(("template", "expected"), BUILT_IN + SPRIG)
def test_a_template_writes_what_go_does(template, expected):
    assert run(template) == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "integer"}, "number"),
        ({"type": ["array", "object", "other"]}, "any[] | Record<string, any> | any"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "type": "boolean"}, "string | null"),
        ({}, "any"),
        ("text", "any"),
    ],
)
def test_ollamas_typescript_types(schema, expected):
    template = GoTemplate("<{{ . | toTypeScriptType }};{{ .ToTypeScriptType }}>", "t.tmpl")
    assert (
        render(MACROS + go.macro("main", template, ()) + "{{ main(data) }}", data=schema)
        == f"<{expected};{expected}>"
    )


def test_ollamas_dates():
    with patch("corral.chat.template.datetime") as clock:
        clock.now.return_value = datetime(2031, 3, 1, 12, 30)
        assert run('{{ currentDate "2006" }} {{ yesterdayDate }}') == "2031-03-01 2031-02-28"


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([*"{}%#\"'\\-\n\r\t é\x1b\u2028😀", "{% endmacro %}", "\\u", "v.n0"])).map(
        "".join
    )
)
def test_text_never_becomes_code(text):
    assert run(f"<{{{{ `{text}` }}}}>") == f"<{text}>".replace("\r", "")  # As in any raw string of Go.
    assert "{{" in text or run(text) == text


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ('{{ define "x" }}', "no `end` for its `define`"),
        ('{{ define "x" }}1{{ end }}{{ block "x" . }}2{{ end }}', "defines the template 'x' twice"),
        ('{{ if .On }}{{ define "x" }}{{ end }}{{ end }}', "`define` inside its `if`"),
        ('{{ $x := 1 }}{{ define "x" }}{{ $x }}{{ end }}', r"`\$x` before it is declared"),
        ('{{ range .List }}{{ block "x" . }}{{ break }}{{ end }}{{ end }}', "stray `break`"),
        ("{{ template .Text }}", "without quotation marks"),
        ('{{ block "x" . }}' * 17, "more than 16 blocks"),
        ('{{ now | date "2006" }}', "`now`, which is not supported"),
        ('{{ "\\ud800" }}', "half of a surrogate pair"),
        ("{{ .Txet }}", "the field `.Txet`"),
        ("{{ .Text 1 }}", "not a function"),
        ("{{ if .On }}{{ $x := 1 }}{{ end }}{{ $x }}", r"`\$x` before it is declared"),
        ("{{ if .On }}{{ else with .Text }}{{ end }}", "`else with` after `if`"),
        ('{{ printf "%5x" 1 }}', "`%5x` in `printf`"),
        ("{{ not }}", "0 arguments instead of 1"),
        ("{{ if }}{{ end }}", "lacks a value"),
        ("{{ if .On }}", "no `end` for its `if`"),
        ("{{ end }}", "stray `end`"),
        ("{{ break }}", "stray `break`"),
        ("{{ (not .On }}", r"lacks a `\)`"),
        ("{{ .Text", "with no `}}`"),
        ("{{ .Text['x'] }}", "cannot be read at"),
        ("{{ range .List }}" * 17, "more than 16 blocks"),
        ("{{ .Text" + " | len" * 20 + " }}", "too long"),
    ],
)
def test_what_cannot_be_compiled_is_named_with_its_line(template, fault):
    with pytest.raises(ModelError, match=rf"^t\.tmpl, line 4: .*{fault}"):
        run("one\n{{- /* two\n */ -}}\n" + template)


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (
            '\n{{ template "x" . }}',
            "line 2: the Go template calls the template 'x', which it does not define",
        ),
        ('{{ block "x" . }}{{ template "x" . }}{{ end }}', "recursion"),
    ],
)
def test_a_call_that_cannot_end_well_fails_its_request(template, fault):
    with pytest.raises(InvalidRequestError, match=fault):
        run(template)

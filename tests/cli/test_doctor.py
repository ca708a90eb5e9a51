"""`corral doctor` on sound and broken installations."""

import sys

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file

from corral.cli import doctor
from corral.runtime import machine


def report(capsys, *models_dirs):
    with pytest.raises(typer.Exit) as exit:
        doctor.doctor(models_dir=models_dirs, config_file=None)
    return exit.value.exit_code, capsys.readouterr().out


def test_a_sound_install_passes_and_large_or_broken_models_are_named(dense, tmp_path, capsys, monkeypatch):
    (tmp_path / "fine.gguf").symlink_to(dense)
    (tmp_path / "torn.gguf").write_text("GGUF")
    monkeypatch.setattr(machine, "free_bytes", lambda: 10**6)
    status, out = report(capsys, tmp_path)
    assert status == 0
    assert "Build        llama-cpp-python 0.3" in out
    assert "Too large    fine" in out
    assert "Unusable     torn" in out


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("raise ImportError('libllama is gone')", "libllama is gone"),
        ("import os; os.abort()", "crashed (Abort"),
    ],
)
def test_a_broken_binding_is_reported_with_its_remedy(tmp_path, capsys, monkeypatch, binding, words):
    (tmp_path / "llama_cpp.py").write_text(binding)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    status, out = report(capsys)
    assert status == 1
    assert words in out
    assert "make install" in out
    assert "Memory" in out


def test_the_build_is_compared_with_the_processor():
    built = "CPU : AVX = 1 | AVX2 = 1 | OPENMP = 1 | "
    assert doctor.check_instruction_sets(built, ["AVX"]).fatal
    assert not doctor.check_instruction_sets(built, ["AVX", "AVX2"]).remedy
    assert "leaves AVX512 unused" in doctor.check_instruction_sets(built, ["AVX", "AVX2", "AVX512"]).text


def test_a_folder_must_be_one(tmp_path):
    (tmp_path / "file").touch()
    assert doctor.check_folder("Cache", tmp_path / "file/cache").fatal
    assert not doctor.check_folder("Cache", tmp_path / "new/cache").fatal


def test_a_model_whose_backend_is_not_installed_is_named(tmp_path, capsys, monkeypatch):
    (folder := tmp_path / "gptj").mkdir()
    (folder / "config.json").write_text('{"architectures": ["GPTJForCausalLM"], "model_type": "gptj"}')
    save_file({"weight": np.zeros(1, np.float32)}, folder / "model.safetensors")
    monkeypatch.setitem(sys.modules, "torch", None)
    _, out = report(capsys, tmp_path)
    assert "0 of 1 listed should load" in out
    assert "No backend   gptj\n  Advice     That needs the transformers extra. Run: pip install" in out

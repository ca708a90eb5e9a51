"""The labels that tell apart the GGUF files of one folder or repository."""

from pathlib import PurePosixPath

import pytest

from corral.catalog.labels import default_label, label_models
from corral.catalog.side_files import repository_models


@pytest.mark.parametrize(
    ("files", "labels", "default"),
    [
        ("m.Q8_0.gguf m.q4_k_m.gguf mmproj-F16.gguf README.md", "Q8_0 Q4_K_M", "Q4_K_M"),
        ("m-F16.gguf m-BF16.gguf m-IQ2_XXS.gguf", "F16 BF16 IQ2_XXS", "F16"),
        ("m-UD-Q4_K_XL.gguf m-Q4_K_L.gguf m_Q4_0_4_4.gguf", "UD-Q4_K_XL Q4_K_L Q4_0_4_4", "UD-Q4_K_XL"),
        ("Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf m-Q2_K.gguf", "Q6_K Q2_K", "Q6_K"),
        ("Q3-8B-Q5_K_M_imat.gguf", "Q5_K_M", "Q5_K_M"),
        ("m-UD-Q4_K_M.gguf m-Q4_K_M.gguf m-MXFP4_MOE.gguf", "UD-Q4_K_M Q4_K_M MXFP4_MOE", "Q4_K_M"),
        ("m-IQ1_S.gguf m-Q3_K_M.gguf m-imatrix.gguf", "IQ1_S Q3_K_M", "Q3_K_M"),
        ("model.gguf", "model", "model"),
        ("small-Q4_K_M.gguf large-Q4_K_M.gguf", "small-Q4_K_M large-Q4_K_M", None),
        ("a/model.gguf b/model.gguf", "a/model.gguf b/model.gguf", None),
    ],
)
def test_each_model_gets_a_label_that_tells_it_apart(files, labels, default):
    models = label_models(repository_models(map(PurePosixPath, files.split())))
    assert (set(models), default_label(models)) == (set(labels.split()), default)

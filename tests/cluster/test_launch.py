import os
from unittest.mock import patch

from corral.cluster import launch
from corral.cluster.config import ClusterConfig


def test_a_folder_with_a_quant_means_the_same_on_an_existing_cluster(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        assert (
            launch.prepare(ClusterConfig.of({"model": "folder:Q8_0"}), "auto").model
            == f"{tmp_path}/folder:Q8_0"
        )

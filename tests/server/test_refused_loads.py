"""A load that is refused changes nothing."""

from corral.core.keys import KeyFile
from tests.serving import serving


def test_a_refused_load_keeps_the_admins_settings_and_logs_no_python_warning(tmp_path, dense):
    file = KeyFile(tmp_path / "keys.json")
    boss, ann = ({"x-api-key": file.add(name, admin=name == "boss")} for name in ("boss", "ann"))
    with serving(dense, "--keys-file", file.path, "--threads", 1, "--context", 512) as server:

        def load(key, **body):
            return server.http.post("/corral/load", json=body, headers=key)

        assert load(boss, settings={"context": 256}).json()["facts"]["context"] == 256
        assert load(ann, keep_alive=0).status_code == 403
        assert load(ann).json()["facts"]["context"] == 256
    assert not [line for line in server.log if "Warning" in line]

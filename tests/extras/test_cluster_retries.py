"""How often a request is sent when each replica that takes it dies. Ray is not started."""

import pytest
from fastapi.testclient import TestClient

from corral.cluster.config import ClusterConfig
from corral.cluster.ingress import Ingress
from corral.cluster.transport import RayTransport
from corral.core.errors import WorkerError
from corral.core.events import Delta, Done, Failed, Started
from corral.server.app import create_app

DEATH = Failed.of(WorkerError("It died."))
OUTCOMES = {
    "silent": [Started(), DEATH],
    "cut": [Started(), Delta(0, "Once"), DEATH],
    "whole": [Started(), Delta(0, "Once", finish_reason="stop"), Done()],
}


@pytest.mark.parametrize("first", ["silent", "cut"])
@pytest.mark.parametrize(("second", "status"), [("silent", 500), ("cut", 500), ("whole", 200)])
def test_a_whole_reply_gets_a_second_try_and_no_third(dense, monkeypatch, first, second, status):
    outcomes = [first, second, "whole"]

    async def one_try(*_):
        yield [*OUTCOMES[outcomes.pop(0)]]

    monkeypatch.setattr(RayTransport, "_attempt", one_try)
    ingress = Ingress(ClusterConfig.of({"model": str(dense)}), "127.0.0.1")
    ingress.resolve_model()
    ingress.state.ready = True
    reply = TestClient(create_app(ingress.state), "http://localhost").post(
        "/v1/completions", json={"prompt": "Hi"}
    )
    ingress.state.engine.close()
    assert (reply.status_code, outcomes) == (status, ["whole"])

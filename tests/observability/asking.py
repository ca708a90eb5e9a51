from prometheus_client.parser import text_string_to_metric_families

from tests.processes import eventually

ENDLESS = {"max_tokens": 3000, "ignore_eos": True, "stream": True, "n": 64}


def complete(server, prompt, headers=None, **fields):
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "temperature": 0} | fields
    return server.http.post("/v1/completions", json=body, headers=headers)


def activity(server, headers=None):
    return server.http.get("/corral/activity", headers=headers).json()


def row_of(server, reply, headers=None):
    def find():
        rows = activity(server, headers)["requests"]
        return next((row for row in rows if row["id"] == reply.headers["x-request-id"]), None)

    assert eventually(find)
    return find()


def line_of(server, reply):
    def find():
        return [line for line in server.log if reply.headers["x-request-id"] in line]

    assert eventually(find)
    (line,) = find()
    return line


def metrics(server):
    """Read the metrics, keyed by each one's name followed by the values of its labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }

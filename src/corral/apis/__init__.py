"""The protocol code of each HTTP API, shared by the server, batch files and `corral.compat`.

Nothing here knows a web framework. An API is a package with at least these three modules:

- `protocol.py` has its request types.
- `convert.py` turns each into a `PreparedRequest`: one of `corral.core.requests`, and how to write the reply.
- `stream.py` has its `ResponseWriter`, which writes the engine's events whole or streamed, and its `error_body`.

Every API builds on `common` and may build on `openai`, but imports no other API.

To add an API, write those three modules and a router in `corral/server/routes/`. Then list the router and the
`error_body` in the two tables of `corral/server/app.py`.
"""

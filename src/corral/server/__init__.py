"""The HTTP server, on FastAPI.

A request passes `middleware/`, and then a route in `routes/`. The route hands its body and a converter from
`corral.apis` to `serving`, which runs it on the engine. `observability/` records the result.
"""

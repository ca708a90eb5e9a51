"""The ASGI middleware that stands before every route: authentication, limits and cancellation."""

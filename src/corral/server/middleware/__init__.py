"""Keys, tenants and limits. `AuthMiddleware` stands before every route and `SharedEngine` behind them, so none can forget."""

from corral.server.context import Admin, Caller, caller
from corral.server.engine import SharedEngine
from corral.server.middleware.auth import AccessPolicy, AuthMiddleware

__all__ = ["AccessPolicy", "Admin", "AuthMiddleware", "Caller", "SharedEngine", "caller"]

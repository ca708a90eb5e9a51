"""Keys, tenants and limits. `Gate` stands before every route and `SharedEngine` behind them, so none can forget."""

from corral.server.access.gate import Gate
from corral.server.context import Admin, Caller, caller
from corral.server.engine import SharedEngine
from corral.server.middleware.auth import Policy

__all__ = ["Admin", "Caller", "Gate", "Policy", "SharedEngine", "caller"]

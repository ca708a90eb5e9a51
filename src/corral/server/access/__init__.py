"""Keys, tenants and limits. `Gate` stands before every route and `SharedEngine` behind them, so none can forget."""

from corral.server.access.callers import Admin, Caller, caller
from corral.server.access.engine import SharedEngine
from corral.server.access.gate import Gate
from corral.server.access.policy import Policy

__all__ = ["Admin", "Caller", "Gate", "Policy", "SharedEngine", "caller"]

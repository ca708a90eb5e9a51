"""Lets a client ask what its key may do."""

from fastapi import APIRouter

from corral.server.context import Caller, caller

router = APIRouter(prefix="/corral")


@router.get("/caller")
async def who() -> Caller:
    """The key's name and tenant, and whether it may change models. Without keys, everybody may."""
    return caller()

"""The page's routes."""

from fastapi import APIRouter

from corral.server.page import files

router = APIRouter()
router.include_router(files.router)

"""`corral doctor`."""

import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from corral.catalog import Catalog
from corral.cli.doctor.checks import Finding
from corral.cli.flags import flags_for
from corral.cli.terminal import harmless
from corral.config.server import Sources
from corral.core.errors import CorralError
from corral.core.files import cache_folder


@flags_for("sources", Sources)
def doctor(sources: dict[str, Any]) -> None:
    """Check the build, the devices, memory and folders.

    Each fault comes with its remedy. The exit status is 1 if something stops Corral from working.
    """
    fatal = False
    for finding in _findings(Sources.from_keywords(sources).paths):
        print(harmless(f"{finding.subject:<13}{finding.text}"), flush=True)
        if finding.remedy:
            print(harmless(f"{'  Fix' if finding.fatal else '  Advice':<13}{finding.remedy}"))
        fatal |= finding.fatal
    raise typer.Exit(int(fatal))


def _findings(models_dirs: list[Path]) -> Iterator[Finding]:
    from importlib.metadata import version

    from corral.cli.doctor import checks
    from corral.cli.doctor import checks as resources

    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("Corral", f"{version('corral')}, {python}")
    yield from checks.examine()
    yield from resources.cores_and_memory()
    yield resources.folder("Cache", cache_folder())
    try:
        catalog = Catalog(models_dirs=models_dirs)
        yield resources.folder("Home", catalog.home)
        yield from resources.models(catalog)
    except (CorralError, OSError) as error:
        yield Finding(
            "Models", str(error), "Check --models-dir, CORRAL_MODELS_DIR and CORRAL_HOME.", fatal=True
        )

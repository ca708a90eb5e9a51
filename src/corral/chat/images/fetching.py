"""Downloads an image, within limits on time, size and redirects."""

import asyncio
from contextlib import aclosing

import httpx

from corral.core.errors import InvalidRequestError

_SECONDS = 10
_REDIRECTS = 3


def fetch(url: str, most_bytes: int) -> bytes:
    """Stops reading once it has more than `most_bytes`."""
    try:
        # A blocking client has a timeout for each read only, so a slow server could hold it for ever.
        return asyncio.run(asyncio.wait_for(_download(url, most_bytes), _SECONDS))
    except TimeoutError:
        reason = f"it took more than {_SECONDS} seconds"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        reason = str(error).rstrip(".") or "the connection failed"
    raise InvalidRequestError(f"An image could not be fetched: {reason}. Send it as a data: URL.")


async def _download(url: str, most_bytes: int) -> bytes:
    async with httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client:
        request = client.build_request("GET", url)
        # httpx can follow redirects itself, but then reads each one's body, however long.
        for _ in range(_REDIRECTS + 1):
            async with aclosing(await client.send(request, stream=True)) as response:
                if not response.next_request:
                    return await _body(response, most_bytes)
                request = response.next_request
    raise httpx.HTTPError(f"it redirects more than {_REDIRECTS} times")


async def _body(response: httpx.Response, most_bytes: int) -> bytes:
    if not response.is_success:
        raise httpx.HTTPError(f"its server answered {response.status_code}")
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > most_bytes:
            break
    return bytes(content)

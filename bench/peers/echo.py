"""The ceiling: uvicorn sending each body back."""

from starlette.types import Receive, Scope, Send


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    chunks, more = [], True
    while more:
        message = await receive()
        chunks.append(message.get("body", b""))
        more = message.get("more_body", False)
    length = sum(map(len, chunks))
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % length)]})
    for index, chunk in enumerate(chunks, 1):
        await send({"type": "http.response.body", "body": chunk, "more_body": index < len(chunks)})

"""The `opserve` command."""


def main() -> None:
    from app.server import serve
    from app.settings import Settings

    serve(Settings())

"""The routes. Those that compute are `app.exchange.Route`s, and those that describe are FastAPI's."""

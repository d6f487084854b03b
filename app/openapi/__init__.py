"""The OpenAPI document, made from FastAPI's routes, the envelopes and the declarations."""

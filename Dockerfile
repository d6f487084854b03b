# Any image with sh, Python 3.11 and its venv module will do.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/src/constraints.txt
RUN python3 -m venv /opt/opserve
WORKDIR /src
# The dependencies come first, so that a change to the code does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt && /opt/opserve/bin/pip install --requirement requirements.txt
COPY . .
RUN /opt/opserve/bin/pip install --no-deps . && /opt/opserve/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/opserve /opt/opserve
COPY deploy/healthcheck.py /opt/opserve/
RUN mkdir /models && chmod a+r /opt/opserve/healthcheck.py
# On this address the service starts only with OPSERVE_API_KEY, or with --no-auth.
ENV PATH=/opt/opserve/bin:$PATH OPSERVE_HOST=0.0.0.0 OPSERVE_PORT=8000 OPSERVE_MODELS=/models
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python3", "/opt/opserve/healthcheck.py"]
# Flags with no command before them are those of `serve`.
ENTRYPOINT ["sh", "-c", \
    "case $1 in -h | --help | --version) ;; -*) set -- serve \"$@\" ;; esac; exec opserve \"$@\"", "opserve"]
CMD ["serve"]

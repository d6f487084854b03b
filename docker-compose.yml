# OPSERVE_API_KEY=… docker compose up --scale opserve=3
services:
  opserve:
    build:
      context: .
      args: [BASE_IMAGE]
    environment:
      OPSERVE_API_KEY: ${OPSERVE_API_KEY:?set it to the key that callers must send}
      # Long enough for the proxy's health checks to notice.
      OPSERVE_DRAIN_SECONDS: 2
    volumes:
      # The short form would take a bare `models` for the name of a volume.
      - type: bind
        source: ${OPSERVE_MODELS:-./models}
        target: /models
        read_only: true
        bind: {create_host_path: true}
    deploy:
      replicas: 2
      resources:
        limits:
          memory: ${OPSERVE_REPLICA_MEMORY:-2g}
    read_only: true
    tmpfs: ["/tmp:size=16m"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # The drain, the longest job and the longest stall.
    stop_grace_period: 160s

  proxy:
    image: haproxy:2.6-alpine
    environment:
      PROXY_BIND: ":8000"
      PROXY_DNS: 127.0.0.11:53
      PROXY_REPLICAS: opserve:8000
    ports:
      - 127.0.0.1:${OPSERVE_PORT:-8000}:8000
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    deploy:
      resources:
        limits:
          memory: 1g
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 160s
    depends_on: [opserve]

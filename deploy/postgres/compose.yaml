# RabbitMQ with the shim, and two instances of xdelay behind HAProxy, with their store in PostgreSQL:
#
#   docker build --tag xdelay .
#   docker compose --file deploy/postgres/compose.yaml up --build --wait
#
#   amqp://app:app@127.0.0.1:5672   the broker, for applications
#   amqp://app:app@127.0.0.1:5680   the gateways, a faster way in for heavy publishers
#   http://127.0.0.1:15680          xdelay's page and API, with the token "example-token"
#
# The passwords are public, so every port stays on loopback. This one database is a single point of
# failure: docs/postgres.md says what to run in its place.

name: xdelay-postgres

services:
  rabbitmq:
    image: ${BROKER_IMAGE:-xdelay-rabbitmq}
    build:
      context: ../..
      target: rabbitmq
      args: [RABBITMQ_IMAGE]
    hostname: rabbitmq
    restart: unless-stopped
    ports:
      - 127.0.0.1:${RABBITMQ_PORT:-5672}:5672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ../compose/rabbitmq.conf:/etc/rabbitmq/conf.d/20-xdelay.conf:ro
      - ../compose/definitions.json:/etc/rabbitmq/definitions.json:ro

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: xdelay
      POSTGRES_PASSWORD: xdelay
    volumes:
      - postgres:/var/lib/postgresql/data

  xdelay-1: &xdelay
    image: ${SIDECAR_IMAGE:-xdelay}
    restart: unless-stopped
    # xdelay waits until both answer.
    depends_on: [rabbitmq, postgres]
    environment:
      XDELAY_AMQP_URL: amqp://xdelay:xdelay@rabbitmq:5672/%2f
      XDELAY_POSTGRES_URL: postgres://xdelay:xdelay@postgres/xdelay
      XDELAY_ADMIN_TOKEN: example-token
    pull_policy: never
    read_only: true
    cap_drop: [ALL]
    healthcheck:
      test: [CMD, xdelay, health, --ready]
      interval: 5s
      start_period: 2m

  xdelay-2: *xdelay

  haproxy:
    image: ${HAPROXY_IMAGE:-haproxy:3.2}
    restart: unless-stopped
    depends_on:
      xdelay-1: { condition: service_healthy }
      xdelay-2: { condition: service_healthy }
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-5680}:5680
      - 127.0.0.1:${HTTP_PORT:-15680}:15680
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

volumes:
  rabbitmq:
  postgres:

# RabbitMQ with the shim, xdelay, Prometheus and Grafana on one machine: docker compose up --build --wait
#
#   amqp://app:app@127.0.0.1:5672   the broker, for applications
#   amqp://app:app@127.0.0.1:5680   the gateway, a faster way in for heavy publishers
#   http://127.0.0.1:3000           the dashboard
#   http://127.0.0.1:15680          xdelay's page; its token: docker compose exec xdelay cat /var/lib/xdelay/admin-token
#   http://127.0.0.1:15672          RabbitMQ's page, as app
#   http://127.0.0.1:9090/alerts    the alerts
#
# The passwords are public, so every port stays on loopback.

services:
  rabbitmq:
    image: ${BROKER_IMAGE:-xdelay-rabbitmq}
    build:
      context: .
      target: rabbitmq
      # This variable names another RabbitMQ image to add the shim to.
      args: [RABBITMQ_IMAGE]
    # RabbitMQ finds its data by its host's name.
    hostname: rabbitmq
    restart: unless-stopped
    ports:
      - 127.0.0.1:${RABBITMQ_PORT:-5672}:5672
      - 127.0.0.1:${MANAGEMENT_PORT:-15672}:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./deploy/compose/rabbitmq.conf:/etc/rabbitmq/conf.d/20-xdelay.conf:ro
      - ./deploy/compose/definitions.json:/etc/rabbitmq/definitions.json:ro
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]
      interval: 5s
      start_period: 2m

  xdelay:
    image: ${SIDECAR_IMAGE:-xdelay}
    build: .
    restart: unless-stopped
    depends_on:
      rabbitmq:
        condition: service_healthy
    environment:
      XDELAY_AMQP_URL: amqp://xdelay:xdelay@rabbitmq:5672/%2f
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-5680}:5680
      - 127.0.0.1:${HTTP_PORT:-15680}:15680
    volumes:
      - xdelay:/var/lib/xdelay
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Stricter than the image's own, so that --wait returns once messages can be published.
    healthcheck:
      test: [CMD, xdelay, health, --ready]
      interval: 5s

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - prometheus:/prometheus
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.1}
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/xdelay.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/xdelay.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/xdelay.yml:ro
      - ./dashboards/xdelay.json:/etc/grafana/dashboards/xdelay.json:ro

volumes:
  rabbitmq:
  xdelay:
  prometheus:

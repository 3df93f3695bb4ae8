#   docker build --tag xdelay .                               the sidecar
#   docker build --tag xdelay-rabbitmq --target rabbitmq .    RabbitMQ with the shim enabled
#
# The runtime image and RabbitMQ's image need a glibc at least as new as the build image's.
ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
ARG RABBITMQ_IMAGE=rabbitmq:4.3-management

FROM ${RUST_IMAGE} AS build
WORKDIR /build
# The dependencies get a layer of their own, which a change to the source leaves in the cache.
COPY Cargo.toml Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' >src/main.rs \
    && cargo build --release --locked \
    && cargo clean --release --package xdelay \
    && rm -r src
COPY . .
RUN cargo build --release --locked --bin xdelay

# The shim is compiled by the Erlang that will run it.
FROM ${RABBITMQ_IMAGE} AS shim
COPY --from=build /build/target/release/xdelay /usr/local/bin/
RUN xdelay --version \
    || { echo "xdelay does not run in RABBITMQ_IMAGE: choose one with glibc, not Alpine" >&2; exit 1; }
RUN xdelay shim build --output /tmp/shim

FROM ${RABBITMQ_IMAGE} AS rabbitmq
COPY --from=shim /tmp/shim/*.ez ${RABBITMQ_HOME}/plugins/
RUN rabbitmq-plugins enable --offline xdelay_shim

# The last stage is the default target.
FROM ${RUNTIME_IMAGE} AS sidecar
LABEL org.opencontainers.image.title="xdelay" \
      org.opencontainers.image.description="Delayed and scheduled messages for RabbitMQ, as a sidecar" \
      org.opencontainers.image.licenses="MIT"
# A new volume takes its owner from this folder.
RUN install -d -o 65532 -g 65532 -m 0700 /var/lib/xdelay
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/xdelay /usr/local/bin/
USER 65532:65532
ENV XDELAY_DATA_DIR=/var/lib/xdelay \
    XDELAY_HTTP_LISTEN=0.0.0.0:15680 \
    XDELAY_GATEWAY_LISTEN=0.0.0.0:5680
VOLUME /var/lib/xdelay
EXPOSE 5680 15680
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["xdelay", "health"]
ENTRYPOINT ["xdelay"]
CMD ["run"]

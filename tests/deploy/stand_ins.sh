# shellcheck shell=bash disable=SC2154
# Images that stand in for the official ones where no registry can be reached. Each has the same
# program, and looks for its settings and data in the same places. Sourced by scripts/test-docker.

# Sets each *_IMAGE variable that is not set yet.
make_stand_ins() {
    ((EUID == 0)) || fail "making stand-in images takes root, for debootstrap"
    need_program debootstrap debootstrap
    # The build stand-in holds this version's dependencies.
    stand_in RUST_IMAGE "rust-$(cksum <Cargo.lock | cut -d ' ' -f 1)" import_rust
    stand_in RUNTIME_IMAGE debian import_on debian
    need_rabbitmq
    stand_in RABBITMQ_IMAGE "rabbitmq-$(rabbitmq_version)" import_rabbitmq
    stand_in PROMETHEUS_IMAGE prometheus import_prometheus
    stand_in POSTGRES_IMAGE postgres import_postgres
    stand_in HAPROXY_IMAGE haproxy import_haproxy
}

# `stand_in VARIABLE TAG COMMAND...` runs the command unless the image is there.
stand_in() {
    [[ -z ${!1:-} ]] || return 0
    local image=xdelay-stand-in:$2 settings=() paths=()
    export "$1=$image"
    docker image inspect "$image" &>/dev/null && return
    echo "Making $image"
    "${@:3}"
}

# `import_on ROOT [PACKAGES]` makes $image of a minimal Debian, this machine's $paths and $settings.
import_on() {
    local root=$cache/$1-root
    if [[ ! -d $root ]]; then
        rm -rf "$root.new"
        debootstrap --variant=minbase ${2:+"--include=$2"} bookworm "$root.new" >/dev/null
        rm -rf "$root.new"/var/{cache/apt,lib/apt/lists}/*
        mv "$root.new" "$root"
    fi
    tar --create --directory "$root" . ${paths:+--directory /} "${paths[@]#/}" |
        docker import "${settings[@]/#/--change=}" - "$image" >/dev/null
}

import_rust() {
    local toolchain home=$cache/stand-in-cargo
    toolchain=$(rustc --print sysroot)
    CARGO_HOME=$home cargo fetch --quiet --locked --target "$(rustc --print host-tuple)"
    paths=("$toolchain"/{bin,lib} "$home"/registry/{cache,index})
    settings=("ENV PATH=$toolchain/bin:/usr/bin CARGO_HOME=$home CARGO_NET_OFFLINE=true")
    import_on compiler gcc,libc6-dev,ca-certificates
}

# As in the official image, a build runs as root and the broker does not.
import_rabbitmq() {
    local prefix=$XDELAY_TEST_RABBITMQ data=/var/lib/rabbitmq
    [[ -x $prefix/bin/erl ]] || fail "the stand-in takes a RabbitMQ with its own Erlang, as conda-forge's"
    paths=("$prefix")
    image=$image-files import_on debian
    docker build --quiet --tag "$image" - >/dev/null <<END
FROM $image-files
ENV RABBITMQ_HOME=$prefix/lib/rabbitmq PATH=$prefix/lib/rabbitmq/sbin:$prefix/bin:/usr/local/bin:/usr/bin
ENV LANG=C.UTF-8 HOME=$data RABBITMQ_MNESIA_BASE=$data/mnesia RABBITMQ_LOG_BASE=/tmp RABBITMQ_LOGS=-
ENV RABBITMQ_CONFIG_FILES=/etc/rabbitmq/conf.d RABBITMQ_ENABLED_PLUGINS_FILE=/etc/rabbitmq/enabled_plugins
RUN chmod 755 /root && install -d -o nobody $data /etc/rabbitmq
RUN rabbitmq-plugins enable --offline rabbitmq_management
CMD ["setpriv", "--reuid=nobody", "rabbitmq-server"]
END
}

import_prometheus() {
    need_prometheus
    paths=("${XDELAY_TEST_PROMETHEUS:-$cache/prometheus}/prometheus")
    settings=(
        "ENTRYPOINT [\"${paths[0]}\"]"
        'CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]'
    )
    import_on debian
}

import_postgres() {
    need_conda postgresql-17 postgresql=17
    paths=("$cache/postgresql-17")
    # shellcheck disable=SC2016 # For the container's shell.
    local start=(
        'chmod 755 /root; install -d -o nobody $PGDATA;'
        'echo $POSTGRES_PASSWORD >/tmp/password; as="setpriv --reuid=nobody";'
        '$as initdb -U $POSTGRES_USER --pwfile=/tmp/password;'
        'echo CREATE DATABASE $POSTGRES_USER | $as postgres --single postgres;'
        'echo host all all all scram-sha-256 >>$PGDATA/pg_hba.conf; exec $as postgres -h 0.0.0.0'
    )
    settings=("ENV PATH=${paths[0]}/bin:/usr/bin PGDATA=/var/lib/postgresql/data" "CMD ${start[*]}")
    import_on debian
}

import_haproxy() {
    settings=('CMD ["/usr/sbin/haproxy", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]')
    import_on haproxy haproxy
}

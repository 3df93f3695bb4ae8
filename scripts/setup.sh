# shellcheck shell=bash
# Sourced by the other scripts, from the project's root. Each `need_*` installs one thing if it is
# missing, into ~/.cache/xdelay unless it is a system package.

cache=$HOME/.cache/xdelay
export XDELAY_TEST_VENV=${XDELAY_TEST_VENV:-$cache/venv}
venv=$XDELAY_TEST_VENV
pika=pika==1.5.2
grafana_sdk='grafana-foundation-sdk==1769699379!11.6.0'

# Everything that the tests use. A new tool takes one line here.
need_test_tools() {
    need_rabbitmq
    need_postgres
    need_program openssl openssl
    need_python "$pika"
    need_python cronsim==2.9 tzdata==2026.6
    need_debian libfaketime
    need_clients
    need_prometheus
    need_python "$grafana_sdk"
}

need_linters() {
    need_python "$pika" ruff==0.17.8 mypy==2.5.0
    need_python "$grafana_sdk"
    need_program shellcheck shellcheck
    need_rabbitmq
    need_java
    need_debian checkstyle php-cli php-codesniffer rubocop
}

# The AMQP libraries that are run through the gateway, beside pika.
need_clients() {
    need_python aio-pika==10.2.1 kombu==5.7.0 taskiq==0.13.0 taskiq-aio-pika==0.6.1
    need_java
    need_debian php-cli php-amqplib ruby ruby-bunny
}

need_java() {
    need_program javac default-jdk-headless
    need_debian librabbitmq-client-java libslf4j-java
}

# Runs a set-up function while cargo compiles: `while_compiling FUNCTION CARGO_ARGUMENT...`.
while_compiling() {
    local install=$1 compiler
    shift
    cargo "$@" &
    compiler=$!
    "$install"
    wait "$compiler"
}

# Sets XDELAY_TEST_RABBITMQ to an installation, unless it names one already.
need_rabbitmq() {
    if [[ -n ${XDELAY_TEST_RABBITMQ:-} ]]; then
        return
    elif [[ -d $cache/rabbitmq-4.2 || -n $(conda_program) ]]; then
        need_conda rabbitmq-4.2 rabbitmq-server=4.2
        export XDELAY_TEST_RABBITMQ=$cache/rabbitmq-4.2
        return
    fi
    local root=
    if [[ ! -d /usr/lib/rabbitmq/lib ]]; then
        root=$cache/rabbitmq-debian
        [[ -d $root/usr ]] || unpack_debian_rabbitmq "$root"
    fi
    local found=("$root"/usr/lib/rabbitmq/lib/rabbitmq_server-*)
    export XDELAY_TEST_RABBITMQ=${found[0]}
}

# Prints the version of the installation in XDELAY_TEST_RABBITMQ.
rabbitmq_version() {
    local found
    for found in "$XDELAY_TEST_RABBITMQ"/{lib/rabbitmq/,}plugins/rabbit-[0-9]*; do
        [[ -e $found ]] && echo "${found##*/rabbit-}" && return
    done
    fail "$XDELAY_TEST_RABBITMQ is not a RabbitMQ installation: it has no plugins/rabbit-VERSION"
}

# `rabbitmq_is_at_least VERSION` tests the installation in XDELAY_TEST_RABBITMQ.
rabbitmq_is_at_least() {
    printf '%s\n' "$1" "$(rabbitmq_version)" | sort --version-sort --check=quiet
}

# Installing the package would start a broker on every interface, so only its Erlang is installed.
unpack_debian_rabbitmq() {
    local root=$1
    mkdir -p "$root"
    apt_get update
    (cd "$root" && apt-get -qq download rabbitmq-server)
    # shellcheck disable=SC2046
    need_debian $(dpkg-deb --field "$root"/*.deb Depends | tr , '\n' | grep -o '^ *erlang-[a-z0-9-]*')
    dpkg-deb --extract "$root"/*.deb "$root"
}

# Unpacked, since installing the package would start a server on every interface.
need_prometheus() {
    local folder=${XDELAY_TEST_PROMETHEUS:-$cache/prometheus} root package
    [[ -x $folder/promtool ]] && return
    echo "Unpacking Prometheus into $folder" >&2
    root=$(mktemp -d)
    [[ -n ${apt_updated:-} ]] || apt_get update
    apt_updated=yes
    # shellcheck disable=SC2046 # Later Debians give promtool a package of its own.
    (cd "$root" && apt-get -qq download prometheus $(apt-cache pkgnames promtool))
    for package in "$root"/*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
    mkdir -p "$folder"
    mv "$root"/usr/bin/{prometheus,promtool} "$folder"
    rm -rf "$root"
}

# The tests start servers of their own. XDELAY_TEST_POSTGRES names the folder of another PostgreSQL.
need_postgres() {
    [[ -n ${XDELAY_TEST_POSTGRES:-} ]] || compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null ||
        need_debian postgresql
}

# `need_conda FOLDER PACKAGE...` fills $cache/FOLDER from conda-forge.
need_conda() {
    local prefix=$cache/$1 conda
    shift
    # The history is written last, so an interrupted install is done again.
    [[ -s $prefix/conda-meta/history ]] && return
    conda=$(conda_program)
    [[ -n $conda ]] || fail "cannot install $*: install micromamba or conda, and try again"
    echo "Installing $* into $prefix" >&2
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# `need_python REQUIREMENT...` adds to the virtual environment in $venv.
need_python() {
    local stamp
    stamp=$venv/installed-$(cksum <<<"$*" | tr ' ' -)
    [[ -e $stamp ]] && return
    if [[ ! -x $venv/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_debian python3-venv
        python3 -m venv "$venv"
    fi
    echo "Installing $* into $venv" >&2
    "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
    touch "$stamp"
}

# `need_program COMMAND PACKAGE...` installs the Debian packages unless the command is there.
need_program() {
    command -v "$1" >/dev/null || need_debian "${@:2}"
}

need_debian() {
    local package missing=()
    for package; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]} with apt-get" >&2
    [[ -n ${apt_updated:-} ]] || apt_get update
    apt_updated=yes
    apt_get install --no-install-recommends "${missing[@]}"
}

apt_get() {
    command -v apt-get >/dev/null ||
        fail "this needs apt-get, or else micromamba or conda for RabbitMQ: see scripts/setup.sh for the list of tools"
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get --yes -qq -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

conda_program() {
    command -v micromamba || command -v mamba || command -v conda || true
}

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Sourced by the other scripts. It writes to standard error only, so that --json output stays clean.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"
PYTHON="${PYTHON:-python$(<"$ROOT/.python-version")}"

exit_with_error() {
    echo "stillme: $*" >&2
    exit 2
}

install_packages() {
    (($#)) || return 0
    command -v apt-get >/dev/null || exit_with_error "install your system's equivalent of these Debian packages: $*"
    local sudo_prefix=()
    ((EUID == 0)) || sudo_prefix=(sudo)
    echo "Installing system packages: $*" >&2
    "${sudo_prefix[@]}" apt-get update -qq >&2
    "${sudo_prefix[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# Each argument is PROGRAM:PACKAGE.
ensure_programs() {
    local pair missing=()
    for pair in "$@"; do
        PATH="$PATH:/usr/sbin" command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    install_packages ${missing[@]+"${missing[@]}"}
}

# For libraries, which have no program to look for. Without dpkg, stillme itself reports a missing library.
ensure_packages() {
    command -v dpkg-query >/dev/null || return 0
    local name missing=()
    for name in "$@"; do
        [[ "$(dpkg-query -W -f '${Status}' "$name" 2>/dev/null)" == *"ok installed"* ]] || missing+=("$name")
    done
    install_packages ${missing[@]+"${missing[@]}"}
}

ensure_python() {
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null ||
        exit_with_error "Python $(<"$ROOT/.python-version") is needed: get it with \`uv python install\`, or name it with PYTHON=..."
    "$PYTHON" -c 'import ensurepip' 2>/dev/null || install_packages "${PYTHON##*/}-venv"
}

# Installs the checkout, with the given extra if any, unless that was done since pyproject.toml changed.
ensure_environment() {
    local extra="${1:-}"
    local stamp="$VENV/installed${extra:+-$extra}"
    cmp -s "$ROOT/pyproject.toml" "$stamp" && return
    ensure_python
    echo "Setting up $VENV" >&2
    [[ "$("$VENV/bin/python" -V 2>&1)" == "$("$PYTHON" -V)" ]] || "$PYTHON" -m venv --clear "$VENV"
    # uv installs torch in seconds, where pip takes minutes.
    "$VENV/bin/pip" install --quiet uv >&2
    "$VENV/bin/uv" pip install --quiet --python "$VENV" --editable "$ROOT${extra:+[$extra]}" >&2
    cp "$ROOT/pyproject.toml" "$stamp"
    cp "$ROOT/pyproject.toml" "$VENV/installed"
}

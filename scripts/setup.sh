# Sourced by demo, test and .ci/run: environments inside the checkout, each made once.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"

# The newest release is the one that the example and the tests' expected failures were recorded on.
newest_rtx=1.7.1.116
older_rtx=(1.4.0.76 1.5.0.114 1.6.1.120)

# environment FOLDER PIP_ARGUMENT...
environment() {
    local folder=$1 stamp
    shift
    stamp=$folder/.installed-$( (echo "$@"; cat pyproject.toml) | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    echo "Installing into $folder: $*" >&2
    [ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"
    touch "$stamp"
}

demo_environment() {
    environment .venv -e . "tensorrt-rtx==$newest_rtx"
}

test_environments() {
    local installs=() install
    environment .venv -e '.[dev,benchmark]' "tensorrt-rtx==$newest_rtx" &
    installs+=($!)
    for release in "${older_rtx[@]}"; do
        environment ".envs/rtx${release%.*.*}" "tensorrt-rtx==$release" &
        installs+=($!)
    done
    for install in "${installs[@]}"; do
        wait "$install"
    done
}

# The tests open pages in a browser, compile a plugin, make TLS certificates and log in to an sshd of their own.
test_programs() {
    local missing=()
    command -v chromium chromium-browser google-chrome >/dev/null || missing+=(chromium)
    for program in g++ openssl busybox; do
        command -v $program >/dev/null || missing+=("$program")
    done
    command -v ssh >/dev/null || missing+=(openssh-client)
    [ -x /usr/sbin/sshd ] || missing+=(openssh-server)
    [ ${#missing[@]} -eq 0 ] || install_packages "${missing[@]}"
}

windows_programs() {
    [ -x /usr/lib/wine/wine64 ] || install_packages wine wine64
}

install_packages() {
    local as_root=()
    if ! command -v apt-get >/dev/null; then
        echo "The tests need these programs; install them first: $*" >&2
        return 1
    fi
    echo "Installing with apt-get: $*" >&2
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

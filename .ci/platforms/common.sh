# What the two emulated platforms share. Each is set up in the folder that is its one argument.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
folder=$(realpath --canonicalize-missing "${1:?Name the folder to set up.}")
mkdir -p "$folder"

need_debian_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "$@"
}

# The slow part is done again only when its recipe changes, or if it was cut short.
set_up_once() {
    local recipe
    recipe=$(cat "$0" "${BASH_SOURCE[0]}" "$project/pyproject.toml" | sha256sum)
    [ "$(cat "$folder/recipe" 2>/dev/null)" = "$recipe" ] && return
    rm -rf "$folder/recipe" "$folder/system"
    mkdir "$folder/system"
    "$1"
    echo "$recipe" > "$folder/recipe"
}

build_wheel() {
    rm -f "$folder"/kernelry-*.whl
    python -m pip wheel --quiet --no-deps --wheel-dir "$folder" "$project"
    wheel=$(echo "$folder"/kernelry-*.whl)
}

# The host's pip resolves them, which is far quicker than an emulated one.
install_dependencies() {
    python -m pip install --quiet --only-binary :all: --no-warn-conflicts "$@" \
        "${wheel}[all]" pip pytest cloudpickle mpmath onnxruntime onnx-ir
}

# The platform's own pip installs the wheel, and so writes the `kernelry` command as for a user.
install_wheel() {
    "$folder/python" -m pip --isolated --disable-pip-version-check install --quiet --no-index \
        --no-deps --no-compile --force-reinstall --no-warn-script-location \
        --root-user-action ignore "$wheel"
}

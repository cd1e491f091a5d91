# Sourced by the scripts in this folder.

# Without bytecode, every process would compile Paddle's thousands of modules again.
unset PYTHONDONTWRITEBYTECODE
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# environment NAME PIP_ARGUMENTS...
# Makes .venv-NAME with $PYTHON, installs into it, and sets $python. It installs again only when
# the arguments, the project's metadata or the kernel's source have changed.
environment() {
    local folder="$root/.venv-$1" wanted
    shift
    python="$folder/bin/python"
    wanted=$(cd "$root" && echo "$@" | cat - setup.cfg setup.py paddle_flashmask_npu/backends/cpu/native/* paddle_flashmask_npu/_dispatch/*/*.cpp | cksum)
    if [[ ! -f "$folder/installed" || "$(<"$folder/installed")" != "$wanted" ]]; then
        echo "Setting up $folder" >&2
        [[ -x "$folder/bin/pip" ]] || "${PYTHON:-python3}" -m venv "$folder"
        (cd "$root" && "$python" -m pip install --quiet --no-compile "$@")
        echo "$wanted" >"$folder/installed"
    fi
}

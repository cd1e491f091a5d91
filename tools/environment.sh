# Sourced by the scripts in this folder.

# Without bytecode, every process would compile Paddle's thousands of modules again.
unset PYTHONDONTWRITEBYTECODE
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# An Ascend machine's Python has the NPU plugin, the one Paddle that works with it, and the packages that CANN imports.
# There, this holds its versions of Paddle and NumPy, as pip constraints. On any other machine it is empty.
ascend_pins=$("${PYTHON:-python3}" -c '
from importlib.metadata import distributions
if any(distributions(name="paddle-custom-npu")):
    for name in ("paddlepaddle", "numpy"):
        print(*[f"{name}=={found.version}" for found in distributions(name=name)][:1])')

# on_npu COMMAND...
# Runs the command on this machine's NPU if its Python has the plugin, and otherwise on the test double.
on_npu() {
    if [[ -n "$ascend_pins" ]]; then env -u CUSTOM_DEVICE_ROOT "$@"; else "$root/tools/fake-ascend" "$@"; fi
}

# Keeps Paddle from loading the plugin in every later command but those of on_npu, so that they run on the CPU.
hide_npu() {
    export CUSTOM_DEVICE_ROOT=
}

# environment_over_host FOLDER
# Makes an environment that also sees $PYTHON's packages. Paddle looks for its plugin under site.PREFIXES, to which
# --system-site-packages alone would not add a host that is itself an environment.
environment_over_host() {
    "${PYTHON:-python3}" -m venv --clear --system-site-packages --without-pip "$1"
    "${PYTHON:-python3}" -c 'import sys; print(f"import site; site.PREFIXES.insert(0, {sys.prefix!r})")' \
        >"$(echo "$1"/lib/python3*/site-packages)/host.pth"
}

# environment NAME PIP_ARGUMENTS...
# Makes .venv-NAME with $PYTHON, installs into it, and sets $python. It installs again only when
# the arguments, the project's metadata or the kernel's source have changed. On an Ascend machine, the environments
# named run, test and benchmark use the machine's own Paddle, plugin and NumPy, and change none of its packages.
environment() {
    local folder="$root/.venv-$1" pins="" wanted
    case "$1" in run | test | benchmark) pins=$ascend_pins ;; esac
    shift
    python="$folder/bin/python"
    wanted=$(cd "$root" && echo "$@" $pins | cat - setup.cfg setup.py paddle_flashmask_npu/backends/cpu/native/* paddle_flashmask_npu/_dispatch/*/*.cpp | cksum)
    if [[ ! -f "$folder/installed" || "$(<"$folder/installed")" != "$wanted" ]]; then
        echo "Setting up $folder" >&2
        if [[ -n "$pins" ]]; then
            environment_over_host "$folder"
            echo "$pins" >"$folder/pins.txt"
            set -- --constraint "$folder/pins.txt" "$@"
        else
            [[ -x "$folder/bin/pip" ]] || "${PYTHON:-python3}" -m venv --clear "$folder"
        fi
        # pip builds the project in its own folder, so two installs must take turns.
        (cd "$root" && flock setup.py "$python" -m pip install --quiet --no-compile "$@")
        echo "$wanted" >"$folder/installed"
    fi
}

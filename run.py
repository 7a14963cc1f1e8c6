"""Usage: python run.py COMMAND [ARGUMENTS]

  demo       Train three small models and plot their calibration.
  test       Run the tests on every backend. ARGUMENTS go to pytest.
  notebooks  Run the notebooks on Colab's library versions, in .venv-colab.
  install    Only install the package and the test dependencies.

Each command first creates its virtual environment from the lock files in requirements/.
"""

# Any Python 3.9 or newer may start this script, including one for which TensorFlow has no build.
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV, COLAB_VENV, UV_VENV = ROOT / ".venv", ROOT / ".venv-colab", ROOT / ".venv-uv"
LOCK_FILE = "requirements/lock.txt"
# In order of preference.
PYTHON_VERSIONS = [(ROOT / ".python-version").read_text(encoding="utf-8").strip(), "3.13"]
COLAB_PYTHON_VERSION = "3.13"
# The backend, the Keras version if it is not the locked one, and the pytest markers.
TEST_PASSES = [
    ("tensorflow", None, "not notebook"),
    ("jax", None, "not once and not hub"),
    ("torch", None, "core and not hub"),
    # The oldest Keras that setup.cfg allows.
    ("tensorflow", "3.10.0", "core and not hub"),
]


def get_executable(venv, name="python"):
    return venv / "Scripts" / f"{name}.exe" if os.name == "nt" else venv / "bin" / name


def run_command(*command, quiet=False, **variables):
    """Run `command` in the repository with more environment `variables`, and return its status."""
    # Without cached bytecode, each of the tests' subprocesses would compile TensorFlow's source.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=quiet).returncode


def get_uv():
    """Return the path of the locked version of uv, which is installed on first use."""
    uv = get_executable(UV_VENV, "uv")
    if not uv.exists():
        if run_command(sys.executable, "-m", "venv", "--clear", UV_VENV, quiet=True):
            sys.exit(f"{sys.executable} cannot create a virtual environment: install python3-venv.")
        if run_command(
            get_executable(UV_VENV), "-m", "pip", "-q", "install", "-c", LOCK_FILE, "uv"
        ):
            sys.exit("pip could not install uv. Check the network connection.")
    return uv


def run_uv(*arguments):
    if run_command(get_uv(), "--quiet", *arguments):
        sys.exit("The installation failed: see uv's message above.")


def create_venv(venv, versions):
    """Create `venv` with the first of the Python `versions` that exists, unless it has one."""
    python = get_executable(venv)
    check = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] not in {versions})"
    if python.exists() and not run_command(python, "-c", check, quiet=True):
        return
    # pyenv's shims expose only the selected version, so its installations are searched directly.
    pyenv_root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    directories = sorted(map(str, pyenv_root.glob("versions/3*/bin")), reverse=True)
    path = os.pathsep.join([*directories, os.environ.get("PATH", "")])
    installed = [("--python", version, "--no-python-downloads") for version in versions]
    for request in [*installed, ("--python", versions[0])]:
        if not run_command(get_uv(), "venv", "--clear", *request, venv, quiet=True, PATH=path):
            return
    sys.exit(f"Install Python {versions[0]} (python.org, or `pyenv install {versions[0]}`).")


def install_package(requirement):
    create_venv(VENV, PYTHON_VERSIONS)
    print("Installing into .venv, which can take a few minutes the first time.", flush=True)
    run_uv("pip", "install", "--python", VENV, "-c", LOCK_FILE, "--editable", requirement)


def run_test_pass(backend, keras_version, markers, arguments):
    print(f"Testing on {backend}, with Keras {keras_version or 'as locked'}.", flush=True)
    variables = {
        "KERAS_BACKEND": backend,
        # Many tests compile the same small programs.
        "JAX_COMPILATION_CACHE_DIR": str(VENV / "jax-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if keras_version:
        variables["PYTHONPATH"] = target = str(VENV / f"keras-{keras_version}")
        options = ["--python", VENV, "--no-deps", "--target", target]
        run_uv("pip", "install", *options, f"keras=={keras_version}")
    options = ["-q", "-n", "2", "--dist", "worksteal", "-m", markers, *arguments]
    return run_command(get_executable(VENV), "-m", "pytest", *options, **variables)


def run_tests(arguments):
    install_package(".[test]")
    statuses = [run_test_pass(*test_pass, arguments) for test_pass in TEST_PASSES]
    # pytest's status 5 means that `arguments` selected none of a pass's tests.
    return max((abs(status) for status in statuses if status != 5), default=5)


def run_notebooks(arguments):
    create_venv(COLAB_VENV, [COLAB_PYTHON_VERSION])
    run_uv("pip", "sync", "--python", COLAB_VENV, "requirements/colab.txt")
    run_uv("build", "--python", COLAB_VENV, "--clear")
    (wheel,) = (ROOT / "dist").glob("*.whl")
    pytest = [get_executable(COLAB_VENV), "-m", "pytest", "-q", "tests/project/test_notebooks.py"]
    return run_command(*pytest, *arguments, ARADALS_WHEEL=str(wheel))


def main(command="", *arguments):
    if command == "demo":
        install_package(".")
        return subprocess.call([get_executable(VENV), "-m", "keras_aradals", "demo", *arguments])
    if command == "test":
        return run_tests(arguments)
    if command == "notebooks":
        return run_notebooks(arguments)
    if command == "install":
        return install_package(".[test]")
    return __doc__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

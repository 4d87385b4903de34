# Source this from the repository's root. Unless PYTHON is already set, it installs the peer libraries into a virtual
# environment, and sets PYTHON to that interpreter.
if [[ -z ${PYTHON:-} ]]; then
    python3 -m venv benches/peers/target/venv
    PYTHON=$PWD/benches/peers/target/venv/bin/python
    "$PYTHON" -m pip install --quiet --requirement benches/peers/requirements.txt
fi

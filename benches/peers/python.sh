# Sourced from the repository's root. Sets PYTHON to an interpreter that has the peers, unless it is set already.
if [[ -z ${PYTHON:-} ]]; then
    python3 -m venv benches/peers/target/venv
    PYTHON=$PWD/benches/peers/target/venv/bin/python
    "$PYTHON" -m pip install --quiet --requirement benches/peers/requirements.txt
fi

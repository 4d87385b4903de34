"""Runs a WebAssembly program under Wasmtime, with the repository's files and this environment.

Usage: wasi.py PROGRAM.wasm [ARGUMENTS]
"""

import sys
from pathlib import Path

import wasmtime


def main() -> int:
    config = wasmtime.Config()
    config.cache = True
    engine = wasmtime.Engine(config)
    wasi = wasmtime.WasiConfig()
    wasi.argv = sys.argv[1:]
    wasi.inherit_env()
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    repository = str(Path(__file__).resolve().parents[1])
    wasi.preopen_dir(repository, repository)
    store, linker = wasmtime.Store(engine), wasmtime.Linker(engine)
    store.set_wasi(wasi)
    linker.define_wasi()
    program = linker.instantiate(store, wasmtime.Module.from_file(engine, sys.argv[1]))
    start = program.exports(store)["_start"]
    assert isinstance(start, wasmtime.Func)
    try:
        start(store)
    except wasmtime.ExitTrap as exited:
        return int(exited.code)
    return 0


if __name__ == "__main__":
    sys.exit(main())

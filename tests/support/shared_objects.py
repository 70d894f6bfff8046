"""Tiny, real ELF shared objects, made with gcc. Equal arguments give equal bytes."""

import subprocess
import tempfile
from pathlib import Path


def shared_object(name, needs=None, provides=None, gcc=("gcc",)) -> bytes:
    """A library that loads only where everything in `needs` is found.

    `needs` maps each library's name to None, to a function in it, or to "function@SYMBOL_VERSION".
    Those libraries need not exist on this machine. `provides` is the one function that this library defines.
    `gcc` is the command of a compiler that sees the host's temporary folder.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder, needs = Path(scratch), needs or {}
        libraries = [_link(gcc, folder, library, symbol) for library, symbol in needs.items()]
        called = [symbol.partition("@")[0] for symbol in needs.values() if symbol]
        return _link(gcc, folder, name, provides, called, libraries).read_bytes()


def _link(gcc, folder, name, symbol, called=(), libraries=()):
    function, _, version = (symbol or "stand_in").partition("@")
    declarations = "".join(f"void {each}(void);" for each in called)
    source = f"{declarations} void {function}(void) {{ {''.join(f'{each}();' for each in called)} }}"
    flags = ["-shared", "-fPIC", "-nostdlib", "-fno-builtin", "-s", f"-Wl,-soname,{name},--no-as-needed"]
    if version:
        (folder / "versions").write_text(f"{version} {{ global: {function}; }};")
        flags.append(f"-Wl,--version-script={folder / 'versions'}")
    command = [*gcc, *flags, "-o", folder / name, "-x", "c", "-", "-x", "none", *libraries]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / name

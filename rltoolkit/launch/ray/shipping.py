"""Packs the user's code that a run imports, with its packages' data, for hosts that lack the launcher's files."""

import collections
import io
import os
import pathlib
import re
import zipfile
from collections.abc import Callable, Iterator

from rltoolkit.launch.ray import imports

MAX_BYTES = 100_000_000  # of one package
_CODE = (".py", ".pyc", ".ipynb")  # which is no data: a module travels only if it is imported
_CREDENTIAL_NAME = re.compile(
    r".*\.(env|key|pem|p12|pfx|jks|keytab)"
    r"|(.*[-_.])?(secret|credential|password|token|api.?key)s?([-_][^.]*)?(\.(txt|json|ya?ml|toml|ini|cfg))?",
    re.IGNORECASE,
)
Files = dict[pathlib.Path, pathlib.Path]  # by their names in the archive


def pack(travellers: object, notify: Callable[[str], None]) -> bytes:
    """A zip of what other hosts need to unpickle `travellers`, and to run the code in them."""
    packages: dict[str, list[imports.Module]] = collections.defaultdict(list)
    for module in imports.own_modules(travellers):
        packages[module.name.partition(".")[0]].append(module)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for package, modules in packages.items():
            files = _data(modules, notify) | {module.import_path: module.file for module in modules}
            if sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
                notify(f"{package} is over {MAX_BYTES // 10**6} MB, so it is not sent. Install it on each host.")
                continue
            for name, file in files.items():
                zipped.write(file, name)
    return archive.getvalue()


def unpack(archive: bytes, folder: pathlib.Path) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        for member in zipped.infolist():
            os.chmod(zipped.extract(member, folder), member.external_attr >> 16 & 0o755)  # simulators stay runnable


def _data(modules: list[imports.Module], notify: Callable[[str], None]) -> Files:
    """The files in and below the folders of one package's modules. A module outside any package has none."""
    beside = {module.import_path.parent: module.file for module in modules if module.import_path.parent.name}
    outermost = {name: code for name, code in beside.items() if not beside.keys() & name.parents}
    files = {}
    for name, code in outermost.items():
        for file in _walk(code.parent):
            if _is_credential(file, code):
                notify(f"{file} looks like a credential, so it is not sent to other hosts.")
            else:
                files[name / file.relative_to(code.parent)] = file
    return files


def _walk(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Leaves out code, and what is unreadable, hidden, a virtual environment or a run folder."""
    for child in sorted(folder.iterdir()):
        # A link counts as hidden if it leads into a hidden folder, such as ~/.ssh.
        route = [child.name, *os.path.relpath(os.path.realpath(child), folder.resolve()).split(os.sep)]
        if not os.access(child, os.R_OK) or any(part.startswith(".") and part != ".." for part in route):
            continue
        if child.is_file() and child.suffix not in _CODE:
            yield child
        elif child.is_dir() and child.name != "__pycache__":
            loops = any(child.samefile(above) for above in (*child.parents, *folder.resolve().parents))
            if not (loops or any(os.path.exists(child / mark) for mark in ("pyvenv.cfg", ".lock"))):
                yield from _walk(child)


def _is_credential(file: pathlib.Path, code: pathlib.Path) -> bool:
    """By its name, by a private key in it, or because only its owner may read it, unlike the code above it."""
    if any(_CREDENTIAL_NAME.fullmatch(name) for name in file.relative_to(code.parent).parts):
        return True
    if code.stat().st_mode & 0o044 and not file.stat().st_mode & 0o044:
        return True
    with open(file, "rb") as content:
        return b"PRIVATE KEY-----" in content.read(10_000)

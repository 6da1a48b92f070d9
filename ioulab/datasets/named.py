"""The bundled datasets, which are downloaded when they are first named."""

import hashlib
import logging
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

import platformdirs

from ioulab.errors import IoULabError, first_line
from ioulab.system.concurrency import progress
from ioulab.system.download import download, mirrored
from ioulab.system.files import BUNDLED, building
from ioulab.system.yaml_files import YamlFile

log = logging.getLogger(__name__)
FOLDER_VARIABLE = "IOULAB_DATASETS"
UNPACKED_LIMIT = 64 * 10**9  # bytes per archive
FILE_LIMIT = 1_000_000  # per archive


def is_named(file: YamlFile) -> bool:
    """Tell whether this is a bundled yaml with archives. No other yaml can cause a download."""
    return "archives" in file.values and file.path.resolve().parent == BUNDLED["dataset"].resolve()


def fetch_if_missing(file: YamlFile) -> Path:
    """Return the dataset's root, and download the dataset first if its folder is missing."""
    default_home = platformdirs.user_data_path("ioulab") / "datasets"
    home = Path(os.environ.get(FOLDER_VARIABLE) or default_home).absolute()
    folder = home / file.path.stem
    if not folder.exists():
        log.info("Downloading the dataset %s to %s", file.path.stem, folder)
        archives = [_fetch_archive(entry["address"], entry.get("md5"), home) for entry in file.values["archives"]]
        # The folder appears only when it is complete. Until then the archives stay, so a retry need not fetch them.
        with building(folder) as draft:
            for archive in archives:
                _unpack(archive, draft)
        for archive in archives:
            archive.unlink()
    return folder / str(file.values.get("path", ""))


def _fetch_archive(address: str, md5: str | None, home: Path) -> Path:
    archive = home / address.rpartition("/")[2]
    if not archive.exists():
        download(mirrored(address), archive)
    if md5:
        _verify(archive, md5)
    return archive


def _verify(archive: Path, md5: str) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with archive.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    if digest.hexdigest() != md5:
        raise IoULabError(f"{archive} does not have its published checksum. Delete it and try again.")


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack the archive's regular files. Links are skipped, and a path that leaves `folder` is an error."""
    try:
        for name, content in _members(archive):
            member_path = PureWindowsPath(name)  # this class knows both separators, and drives
            if member_path.anchor or ".." in member_path.parts:
                raise IoULabError(f"{archive} was not unpacked: '{name}' would land outside its folder.")
            path = folder.joinpath(*member_path.parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with content, path.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        raise IoULabError(f"{archive} is damaged ({first_line(error)}). Delete it and try again.") from None


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and content of each regular file in a zip or tar archive."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as bundle:
            entries = [entry for entry in bundle.infolist() if not entry.is_dir()]
            _check_size(archive, [entry.file_size for entry in entries])
            for entry in progress(entries, "Unpacking", unit="file"):
                yield entry.filename, bundle.open(entry)
    else:
        with tarfile.open(archive, "r:") as tar:
            members = [member for member in tar if member.isfile()]
            _check_size(archive, [member.size for member in members])
            for member in progress(members, "Unpacking", unit="file"):
                if content := tar.extractfile(member):
                    yield member.name, content


def _check_size(archive: Path, sizes: list[int]) -> None:
    if sum(sizes) > UNPACKED_LIMIT or len(sizes) > FILE_LIMIT:
        raise IoULabError(
            f"{archive} unpacks to more than the limits of {UNPACKED_LIMIT:,} bytes and {FILE_LIMIT:,} files."
        )

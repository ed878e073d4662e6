"""The datapipes that are tied to a package or service that feedline does not use. Each names its replacement."""

from __future__ import annotations

from typing import Any, ClassVar

from feedline.datapipes.base import IterDataPipe, functional_datapipe

AISTORE = "AIStore, which feedline leaves out.\nUse {} with AIStore's S3 endpoint."
IOPATH = "iopath, which feedline leaves out.\nUse {}."
GOOGLE_DRIVE = "Google Drive, which feedline leaves out.\nUse HttpReader with a direct link, or fetch the file first."
RAR = "rar, which feedline leaves out.\nRepack the archive, and use TarArchiveLoader or ZipArchiveLoader."
TORCHARROW = "TorchArrow, which feedline leaves out.\nUse batch and collate or rows2columnar, or feedline.read_parquet."


class _Absent(IterDataPipe[Any]):
    _tied_to: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} is tied to {self._tied_to}")


def _absent(name: str, method: str, tied_to: str) -> type[_Absent]:
    made = type(name, (_Absent,), {"_tied_to": tied_to, "__doc__": f"Tied to {tied_to}", "__module__": __name__})
    return functional_datapipe(method)(made)


AISFileLister = _absent("AISFileLister", "list_files_by_ais", AISTORE.format("FSSpecFileLister"))
AISFileLoader = _absent("AISFileLoader", "load_files_by_ais", AISTORE.format("FSSpecFileOpener"))
IoPathFileLister = _absent("IoPathFileLister", "list_files_by_iopath", IOPATH.format("FSSpecFileLister"))
IoPathFileOpener = _absent("IoPathFileOpener", "open_files_by_iopath", IOPATH.format("FSSpecFileOpener"))
IoPathSaver = _absent("IoPathSaver", "save_by_iopath", IOPATH.format("FSSpecSaver"))
GDriveReader = _absent("GDriveReader", "read_from_gdrive", GOOGLE_DRIVE)
RarArchiveLoader = _absent("RarArchiveLoader", "load_from_rar", RAR)
DataFrameMaker = _absent("DataFrameMaker", "dataframe", TORCHARROW)
ParquetDataFrameLoader = _absent("ParquetDataFrameLoader", "load_parquet_as_df", TORCHARROW)

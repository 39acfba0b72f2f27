"""Google Cloud Storage behind the op tables. A path is `bucket/name`, and `""` lists buckets."""

from filesystem_api import Capability, FilesystemOps, Plugin, RandomAccessFileOps
from gcsfs_plugin._filesystem import GcsFilesystem
from gcsfs_plugin._reader import Reader

__all__ = ["plugin"]

plugin = Plugin(
    name="gcs",
    schemes=("gs", "gcs"),
    filesystem=FilesystemOps.of(GcsFilesystem),
    random_access_file=RandomAccessFileOps.of(Reader),
    capabilities=Capability.VERSIONS | Capability.CHECKSUMS,
)

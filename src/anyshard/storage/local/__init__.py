"""A store on a mounted file system: a local disk, NFS, Lustre and the like."""

from anyshard.storage.local.store import LocalStore

__all__ = ["LocalStore"]

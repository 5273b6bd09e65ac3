"""Simulated cluster file systems: Python's file calls on a local folder, changed as each one's manual describes."""

import contextlib
import errno
import fcntl
import os
import stat
from pathlib import Path
from unittest import mock

_flock, _listdir, _replace = fcntl.flock, os.listdir, os.replace


def _fail(number):
    raise OSError(number, os.strerror(number))


class Local:
    def flock(self, file, operation):
        _flock(file, operation)

    def listdir(self, folder):
        return _listdir(folder)

    def rename(self, source, target):
        _replace(source, target)

    @contextlib.contextmanager
    def mounted(self):
        with (
            mock.patch("fcntl.flock", self.flock),
            mock.patch.multiple(os, listdir=self.listdir, rename=self.rename, replace=self.rename),
        ):
            yield


class Nfs(Local):
    """See flock(2), nfs(5) and rename(2). A listing here never shows the files that another rank wrote."""

    def flock(self, file, operation):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            _fail(errno.EBADF)
        _flock(file, operation)

    def listdir(self, folder):
        return [name for name in _listdir(folder) if "-rank00001-" not in name]


class NfsThatResends(Nfs):
    """The server renames and its answer is lost, so the request that is sent again finds no such file."""

    def rename(self, source, target):
        _replace(source, target)
        if Path(target).name == "manifest.json" or Path(target).is_dir():
            _fail(errno.ENOENT)


class LustreWithoutLocks(Local):
    """Mounted with `noflock`."""

    def flock(self, file, operation):
        _fail(errno.ENOSYS)


class BucketThatRenamesFiles(Local):
    """As gcsfuse is on a flat bucket. Its locks do not reach the other machine."""

    def flock(self, file, operation):
        pass

    def rename(self, source, target):
        _fail(errno.EMFILE) if stat.S_ISDIR(os.stat(source).st_mode) else _replace(source, target)


class BucketThatRenamesPiecemeal(BucketThatRenamesFiles):
    """As s3fs is: a folder moves one object after another."""

    def rename(self, source, target):
        if not stat.S_ISDIR(os.stat(source).st_mode):
            return _replace(source, target)
        if os.path.isdir(target) and _listdir(target):
            _fail(errno.ENOTEMPTY)
        os.makedirs(target, exist_ok=True)
        for name in sorted(_listdir(source)):
            _replace(Path(source, name), Path(target, name))
        return os.rmdir(source)


class BucketWithoutRenaming(BucketThatRenamesFiles):
    """As Mountpoint for Amazon S3 is."""

    def rename(self, source, target):
        _fail(errno.ENOSYS)

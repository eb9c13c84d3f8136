"""What a failing disk, a careless script or a clean-up job does to a file or a folder."""

import contextlib
import errno
import os
import shutil

SECTOR_BYTES = 512
PAGE_BYTES = 4096


def _overwrite(path, offset, data):
    """A full disk may refuse even this, where the file has a hole."""
    try:
        with open(path, "r+b", buffering=0) as file:
            file.seek(offset)
            file.write(data)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def _corrupt_bytes(path, size, random):
    """LMDB keeps its roots in the first two pages, and a page's header in its first sector."""
    pages = -(-size // PAGE_BYTES)
    start = random.randrange(random.choice([min(2, pages), pages, pages])) * PAGE_BYTES
    length = random.choice([PAGE_BYTES, SECTOR_BYTES, 1])
    start += random.choice([0, random.randrange(0, PAGE_BYTES, length)])
    start = min(start, size - 1)
    length = min(length, size - start)
    content = path.read_bytes()
    name, data = random.choice(
        [
            ("zeros", bytes(length)),
            ("ones", b"\xff" * length),
            ("noise", random.randbytes(length)),
            ("a flipped bit", bytes(byte ^ 1 for byte in content[start : start + 1])),
            ("another page's bytes", content[random.randrange(pages) * PAGE_BYTES :][:length]),
        ]
    )
    _overwrite(path, start, data)
    return f"{name} over {len(data)} bytes at {start}"


def corrupt(path, random):
    """Damages a file in place. Returns whether there was anything to damage."""
    try:
        if not (size := path.stat().st_size):
            return False
        if random.random() < 0.3:
            length = random.choice(
                [0, random.randrange(size), random.randrange(0, size, PAGE_BYTES)]
            )
            os.truncate(path, length)
            what = f"cut to {length} bytes"
        else:
            what = _corrupt_bytes(path, size, random)
    except FileNotFoundError:
        return False
    print(f"{path.parent.name}/{path.name}, of {size} bytes: {what}")
    return True


def remove(path):
    """As `rm -rf`, which leaves whatever the daemon makes there meanwhile."""
    print(f"{path.parent.name}/{path.name}: removed")
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()

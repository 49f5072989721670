"""Takes compiled files apart and puts them together, by docs/format.md alone."""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np

import fewmul
from command import ROOT

MAGIC = b"\x89FEWMUL\n"
KEPT = sorted((ROOT / "crates" / "fewmul-format" / "tests" / "data").glob("*.fewmul"))


def split(content):
    """The header, and each tensor's bytes."""
    magic, _, length = struct.unpack_from("<8sIQ", content)
    assert magic == MAGIC
    header, at, tensors = json.loads(content[24 : 24 + length]), 28 + length, []
    for entry in header["tensors"]:
        start = at + -at % 64
        count, size = math.prod(entry["shape"]), np.dtype(entry["dtype"]).itemsize
        if "signs" in entry:
            at = start + entry["shape"][entry["signs"]] * size + math.ceil(count / 8)
        elif entry.get("quantized", {}).get("exact"):
            at = start
        else:
            at = start + count * size
        tensors.append(content[start:at])
    assert at + 4 == len(content)
    return header, tensors


def join(header, tensors, version=1):
    """A file with the right checksums. The header may be given as bytes."""
    if not isinstance(header, bytes):
        header = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    data = bytearray()
    for tensor in tensors:
        data += bytes(-(28 + len(header) + len(data)) % 64) + tensor
    content, checksum = b"", 0
    for part in struct.pack("<8sIQ", MAGIC, version, len(header)), header, data:
        checksum = zlib.crc32(part, checksum)
        content += part + struct.pack("<I", checksum)
    return content


def saved(session):
    """The content of a session's file."""
    session.save("saved.fewmul")
    return Path("saved.fewmul").read_bytes()


def kept_arrays(path):
    """The inputs and the expected outputs of a kept file, by name."""
    record = np.load(path.with_suffix(".npy"), max_header_size=1 << 20)
    return {name: record[name] for name in record.dtype.names}


def reloaded(session, **options):
    return fewmul.InferenceSession(saved(session), **options)

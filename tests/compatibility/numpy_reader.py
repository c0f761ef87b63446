"""Reads a closed table with NumPy alone, and ``zstandard`` where it is compressed, from docs/format.md."""

import io
import itertools
import json
import math
import struct

import numpy as np

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    None,
    "float32",
    "float64",
]
SEGMENT = 65_536


def decode(coded):
    if coded[:1] != b"\1":
        return coded[1:]
    import zstandard

    return zstandard.decompress(coded[1:])


class Reader:
    def __init__(self, path):
        self.data = path.read_bytes()
        assert self.data[:12] in (b"RLRSTABL\1\0\0\0", b"RLRSTABL\2\0\0\0")
        self.capacity, place = self.word(16), self.word(40)
        start = 151_552 + ((place & 0xFFFFFFFF) - 1) * 64
        description = json.loads(self.data[start + 16 : start + 16 + self.word(start)])
        self.heterogeneous, self.layout = description["settings"]["heterogeneous"], description["layout"]
        self.compressed = (description["settings"].get("compress") or {"keys": []})["keys"]
        self.body = math.ceil((151_552 + (place >> 32 & 0x7FFFFFFF) * 64) / 4096) * 4096

    def word(self, offset):
        return struct.unpack_from("<Q", self.data, offset)[0]

    def in_slot(self, slot, offset):
        return self.word(self.body + slot * self.layout["stride"] + offset)

    def slots(self):
        """The slots of the live rows, oldest first."""
        oldest = max(self.word(64) >> 8, self.word(72) >> 8, self.word(128) - self.capacity)
        ready = (slot for slot in range(self.capacity) if self.in_slot(slot, 0) & 0xFFFFFFFF == 0xFFFFFFFE)
        return sorted(
            (slot for slot in ready if self.in_slot(slot, 8) >= oldest),
            key=lambda slot: self.in_slot(slot, 8),
        )

    def priority(self, slot):
        leaf = self.body + self.layout["tree"] + slot // 16 * 192 + 64 + slot % 16 * 8
        return -struct.unpack_from("<f", self.data, leaf)[0]

    def blob(self, slot, offset):
        arena, found = self.body + self.layout["arena"], b""
        position, length = self.in_slot(slot, offset), self.in_slot(slot, offset + 8) & 0xFFFFFFFF
        while len(found) < length:
            segment = position // SEGMENT * SEGMENT
            found += self.data[arena + position : arena + segment + SEGMENT][: length - len(found)]
            position = self.word(arena + segment + 8) * SEGMENT + 64
        return found

    def unpack(self, slot, offset):
        """The value of the reference at ``offset`` in a slot."""
        value, key = (decode(self.blob(slot, offset + each)) for each in (0, 16))
        return (np.frombuffer(value, np.uint8) + np.frombuffer(key, np.uint8)).tobytes() if key else value

    def field(self, field, slot):
        data, offset = self.data, self.body + field["offset"] + slot * field["stride"]
        if field.get("packed"):
            data, offset = self.unpack(slot, field["offset"]), 0
        elif field["follows"] is not None:
            link = self.in_slot(slot, self.layout["next"]) >> 8
            if link & 3 == 3:
                return self.field(self.layout["fields"][field["follows"]], (link >> 2) % self.capacity)
            data, offset = self.blob(slot, self.layout["blob"]), field["offset"]
        return np.frombuffer(data, field["dtype"], math.prod(field["shape"]), offset).reshape(field["shape"])

    def row(self, slot):
        """A heterogeneous row in its structure, or a fixed one by the paths of its fields."""
        if self.heterogeneous:
            packed = self.unpack(slot, self.layout["packed"]) if self.layout.get("packs") else b""
            return Row(self.blob(slot, self.layout["blob"]), packed, self.compressed).item()
        return {tuple(field["path"]): self.field(field, slot) for field in self.layout["fields"]}


class Row:
    def __init__(self, blob, packed, compressed):
        self.packed, self.compressed, self.path = io.BytesIO(packed), compressed, []
        length, count = struct.unpack_from("<II", blob)
        self.sizes = iter(struct.unpack_from(f"<{count}I", blob, 8))
        self.blob, self.at, self.data = blob, 8 + 4 * count, 8 + 4 * count + length

    def take(self, code):
        (value,) = struct.unpack_from("<" + code, self.blob, self.at)
        self.at += struct.calcsize("<" + code)
        return value

    def text(self):
        return self.take(f"{self.take('H')}s").decode()

    def shape(self):
        return [next(self.sizes) for _ in range(self.take("B"))]

    def dimensions(self):
        """A TensorDict's batch size, and its names."""
        shape = self.shape()
        if self.blob[self.at] != 10:
            return shape, None
        self.at += 1
        return shape, [self.text() if self.take("B") == 8 else None for _ in shape]

    def until_end(self, read):
        found = []
        while self.blob[self.at]:
            found.append(read())
        self.at += 1
        return found

    def entry(self, key):
        self.path.append(key)
        item = self.item()
        return self.path.pop(), item

    def is_packed(self, size):
        paths = [self.path, self.path[1:]] if self.path[:1] == ["next"] else [self.path]
        return size > 128 and any(path[: len(key)] == key for key in self.compressed for path in paths)

    def item(self):
        tag = self.take("B")
        if tag == 1:
            return None
        if tag in (2, 3):
            positions = itertools.count()
            return (list, tuple)[tag - 2](self.until_end(lambda: self.entry(next(positions))[1]))
        if tag in (4, 5):
            if tag == 5:
                self.dimensions()
            return dict(
                self.until_end(lambda: self.entry(self.text() if self.take("B") == 8 else self.take("q")))
            )
        if tag in (6, 7):
            return (self.text(), self.item())[1]
        dtype, shape = DTYPES[self.take("B")], self.shape()
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.is_packed(size):
            array = np.frombuffer(self.packed.read(size), dtype).reshape(shape)
        else:
            array = np.frombuffer(self.blob, dtype, math.prod(shape), self.data).reshape(shape)
            self.data += size
        return {19: array.item, 20: lambda: array.tobytes().decode(), 21: array.tobytes}.get(
            tag, lambda: array
        )()

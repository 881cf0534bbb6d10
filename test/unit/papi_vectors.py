"""Packs seeded values for every message under a folder with VPP's own Python client, and prints them as JSON."""
import json
import pathlib
import random
import sys

from vpp_papi import VPPApiJSONFiles, vpp_serializer

rng = random.Random(2606)
with_options = vpp_serializer.Packer.get_packer_with_options


def without_leak(self, kind, options):
    """The client registers a field's default under its type's name, from where later fields inherit it."""
    registered = vpp_serializer.types[kind]
    packer = with_options(self, kind, options)
    vpp_serializer.types[kind] = registered
    return packer


vpp_serializer.Packer.get_packer_with_options = without_leak


def parts(definition):
    return [[item for item in field if not isinstance(item, dict)] for field in definition[1:] if isinstance(field, list)]


def value_of(api, kind, length=None):
    """The value as the Python client takes it, and as JSON."""
    name = kind.removeprefix("vl_api_").removesuffix("_t")
    if kind == "string":
        text = "".join(rng.choices("abc xyz-09", k=rng.choice([length - 1, length // 2]) if length else rng.randrange(40)))
        return text, text
    if length is not None and kind == "u8":
        data = rng.randbytes(length)
        return data, {"$bytes": data.hex()}
    if length is not None:
        items = [value_of(api, kind) for _ in range(length)]
        return [item[0] for item in items], [item[1] for item in items]
    if kind in ("bool", "f64"):
        value = rng.random() < 0.5 if kind == "bool" else rng.uniform(-1e9, 1e9)
        return value, value
    if kind[0] in "ui" and kind[1:].isdigit():
        bits = int(kind[1:])
        value = rng.getrandbits(bits) - (1 << bits - 1 if kind[0] == "i" else 0)
        return value, {"$big": str(value)} if bits == 64 else value
    if name in api["aliases"]:
        return value_of(api, api["aliases"][name]["type"], api["aliases"][name].get("length"))
    for enum in api["enums"] + api["enumflags"]:
        if enum[0] == name:
            return (rng.choice(parts(enum))[1],) * 2
    for union in api["unions"]:
        if union[0] == name:
            return record(api, [rng.choice(parts(union))])
    return record(api, parts(next(each for each in api["types"] + api["messages"] if each[0] == name)))


def record(api, fields):
    counts = {field[3]: rng.randrange(1, 4) for field in fields if len(field) == 4}
    values = {}
    for kind, name, *size in fields:
        length = counts[size[1]] if len(size) == 2 else size[0] if size else None
        if length == 0 and kind != "string":
            length = 2
        values[name] = value_of(api, kind, length)
        if name in counts:
            values[name] = (counts[name], {"$big": str(counts[name])} if kind == "u64" else counts[name])
    return {name: pair[0] for name, pair in values.items()}, {name: pair[1] for name, pair in values.items()}


vectors = []
for path in sorted(pathlib.Path(sys.argv[1]).rglob("*.api.json")):
    api = json.loads(path.read_text())
    with path.open() as file:
        messages, _ = VPPApiJSONFiles.process_json_file(file)
    for definition in api["messages"]:
        message = messages[definition[0]]
        common = {"module": api["module"], "name": definition[0], "crc": message.crc}
        for _ in range(3):
            theirs, ours = record(api, parts(definition))
            vectors.append({**common, "value": ours, "bytes": message.pack(theirs).hex()})
        try:
            vectors.append({**common, "value": {"_vl_msg_id": 1}, "bytes": message.pack({"_vl_msg_id": 1}).hex(), "defaults": True})
        except Exception:
            # The Python client cannot leave out a fixed array of structures, or a named default.
            pass
json.dump(vectors, sys.stdout)

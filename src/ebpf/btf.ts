/** The structures and enums of a BPF object, from its type information. */
export interface StructType {
  readonly size: number;
  /** By member, in bytes. */
  readonly offsets: Readonly<Record<string, number>>;
}

export interface Types {
  readonly structs: ReadonlyMap<string, StructType>;
  /** The names of each enum's values, by value. */
  readonly enums: ReadonlyMap<string, readonly string[]>;
}

const STRUCT = 4;
const ENUM = 6;
/** The bytes after a type's own 12, by kind: a fixed part, and a part for each member. */
const EXTRA: Readonly<Record<number, [number, number]>> = {
  1: [4, 0],
  3: [12, 0],
  4: [0, 12],
  5: [0, 12],
  6: [0, 8],
  13: [0, 8],
  14: [4, 0],
  15: [0, 12],
  17: [4, 0],
  19: [0, 12],
};

export function parseBtf(bytes: Buffer): Types {
  const word = (at: number): number => bytes.readUInt32LE(at);
  const start = word(4) + word(8);
  const strings = word(4) + word(16);
  const nameAt = (at: number): string =>
    bytes.toString("utf8", strings + word(at), bytes.indexOf(0, strings + word(at)));
  const structs = new Map<string, StructType>();
  const enums = new Map<string, string[]>();
  for (let at = start; at < start + word(12); ) {
    const kind = (word(at + 4) >>> 24) & 0x1f;
    const count = word(at + 4) & 0xffff;
    const [fixed, each] = EXTRA[kind] ?? [0, 0];
    const members = Array.from({ length: each && count }, (_, position) => at + 12 + position * each);
    if (kind === STRUCT) {
      const offsets = members.map((member) => [nameAt(member), (word(member + 8) & 0xffffff) / 8] as const);
      structs.set(nameAt(at), { size: word(at + 8), offsets: Object.fromEntries(offsets) });
    } else if (kind === ENUM) {
      const names: string[] = [];
      for (const member of members) names[word(member + 4)] = nameAt(member);
      enums.set(nameAt(at), names);
    }
    at += 12 + fixed + count * each;
  }
  return { structs, enums };
}

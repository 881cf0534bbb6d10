// Writes the TypeScript descriptions of what the agent shares with the C, as clang reads it: layouts.js [ROOT_OF_OUTPUT]
import { execFileSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { machine } from "node:os";
import { dirname, join } from "node:path";

const CORE = {
  output: "src/flow/generated/layouts.ts",
  include: ["src/flow/core/question.h", "src/flow/native/flow-file.h"],
  flags: ["-D_GNU_SOURCE"],
  structs: `prefix settings pod source node uplink frontend source_range group_key group policy isolation peer_key
    port_key memif_key flow flow_shape account drop_event log_entry question port_id network member_key network_port
    station_key station_address`,
  enums: "drop_reason origin flow_state opener flow_flag exit owner shortage ticket_status ruling tier peer_path",
  constants: `TABLE_LAYOUT GROUP_SIZE BUCKET_SIZE OWNERS ACCOUNTS_AT LOG_AT LOG_ENTRIES FLOWS_AT HANDSHAKE_SECONDS TCP_SECONDS
    HALF_CLOSED_SECONDS BRIEF_SECONDS STREAM_SECONDS`,
};

const EBPF = {
  output: "src/ebpf/generated/layouts.ts",
  include: ["src/ebpf/bpf/datapath.c"],
  flags: ["-target", "bpf", `-I/usr/include/${machine()}-linux-gnu`],
  structs: "devices shortcut",
  enums: "",
  constants: "",
};

/** The C types that src/flow/struct.ts has a description of. */
const KNOWN = {
  __u8: "U8",
  __u16: "U16",
  __u32: "U32",
  __u64: "U64",
  __be16: "PORT",
  bool: "BOOL",
  _Bool: "BOOL",
  "__u8[6]": "MAC",
  "struct address": "ADDRESS",
  "struct list_id": "LIST_ID",
};

const words = (text) => text.match(/\w+/g) ?? [];

/** The macros go into an enum, whose values the compiler works out. */
function declarationsOf({ include, flags, constants }) {
  const members = words(constants).map((name) => `of_${name} = ${name},`);
  const input = `${include.map((path) => `#include "${path}"\n`).join("")}enum macros { ${members.join("")} none };`;
  const argv = [...flags, "-I.", "-x", "c", "-fsyntax-only", "-Xclang", "-ast-dump=json", "-"];
  const { inner } = JSON.parse(execFileSync(process.env.CLANG ?? "clang", argv, { input, maxBuffer: 2 ** 29 }));
  return (kind, name, memberKind) => {
    const found = inner.find((each) => each.kind === kind && each.name === name && each.inner);
    if (!found) throw new Error(`the C has no ${name}`);
    return found.inner.filter((each) => each.kind === memberKind);
  };
}

function valuesOf(members) {
  const valueIn = (node) => node?.value ?? (node?.inner && valueIn(node.inner[0]));
  let next = 0;
  return members.map((member) => {
    const value = Number(valueIn(member) ?? next);
    next = value + 1;
    return [member.name, value];
  });
}

function sourceOf(unit) {
  const membersOf = declarationsOf(unit);
  const structs = new Map();
  function describe(type) {
    const [, element, length] = /^(.+)\[(\d+)\]$/.exec(type) ?? [];
    if (KNOWN[type] || type.startsWith("enum ")) return `c.${KNOWN[type] ?? "U32"}`;
    if (element) return `c.array(${describe(element)}, ${length})`;
    const name = type.replace("struct ", "");
    const fields = membersOf("RecordDecl", name, "FieldDecl").map(
      (each) => `  ${each.name}: ${describe(each.type.qualType)},\n`,
    );
    structs.set(name, `const ${name} = c.struct({\n${fields.join("")}});\n`);
    return name;
  }
  for (const name of words(unit.structs)) describe(`struct ${name}`);
  const enumOf = (name) => valuesOf(membersOf("EnumDecl", name, "EnumConstantDecl"));
  const declareEnum = (name) =>
    `export const ${name.toUpperCase()} = {\n${enumOf(name)
      .map(([member, value]) => `  ${member}: ${value},\n`)
      .join("")}} as const;\n`;
  const constants = enumOf("macros")
    .slice(0, -1)
    .map(([name, value]) => `export const ${name.slice(3)} = ${value};\n`);
  return [
    `// Generated from the C by scripts/layouts.js. Do not edit.\nimport * as c from "../../flow/struct.ts";\n`,
    ...structs.values(),
    `export const LAYOUTS = {\n${[...structs.keys()].map((name) => `  ${name},\n`).join("")}};\n`,
    ...words(unit.enums).map(declareEnum),
    ...(constants.length > 0 ? [constants.join("")] : []),
  ].join("\n");
}

for (const unit of [CORE, EBPF]) {
  const path = join(process.argv[2] ?? ".", unit.output);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, sourceOf(unit));
}

/** Reads one `.api.json` document into definitions. Comments in it are dropped here. */
import { z } from "zod";

export interface FieldDefinition {
  name: string;
  /** A scalar, `string`, or the name of a definition without its `vl_api_` and `_t`. */
  type: string;
  /** A fixed length, the counting field's name, or 0 for an open end. */
  length?: number | string | undefined;
  fallback?: number | boolean | string | undefined;
}

export type Definition =
  | { kind: "struct" | "union"; name: string; fields: FieldDefinition[] }
  | { kind: "enum"; name: string; type: string; members: [string, number][] }
  | { kind: "alias"; name: string; target: FieldDefinition };

export interface MessageDefinition {
  name: string;
  crc: string;
  fields: FieldDefinition[];
}

export interface ApiModule {
  name: string;
  definitions: Map<string, Definition>;
  messages: MessageDefinition[];
  services: Record<string, z.infer<typeof service>>;
}

// Every name ends up in source code, so nothing but identifiers gets through.
const identifier = z.string().regex(/^[A-Za-z_]\w*$/, "not an identifier");
const options = z.looseObject({
  default: z.union([z.number(), z.boolean(), z.string()]).optional(),
  crc: z
    .string()
    .regex(/^0x[0-9a-f]{1,8}$/)
    .optional(),
  enumtype: identifier.optional(),
});
const part = z.union([identifier, z.number().int().nonnegative(), options]);
const field = z.tuple([identifier, identifier], part);
const block = z.array(z.tuple([identifier], z.union([field, options]))).default([]);
const enums = z.array(z.tuple([identifier], z.union([z.tuple([identifier, z.number()], part), options]))).default([]);
const service = z.object({
  reply: identifier,
  stream: z.boolean().optional(),
  stream_msg: identifier.optional(),
  events: z.array(identifier).optional(),
});
const document = z.object({
  module: z
    .string()
    .regex(/^\w[\w-]*$/)
    .optional(),
  types: block,
  unions: block,
  messages: block,
  enums,
  enumflags: enums,
  aliases: z.record(identifier, z.object({ type: identifier, length: z.number().int().optional() })).default({}),
  services: z.record(identifier, service),
});

type Options = z.infer<typeof options>;

const bare = (type: string): string => type.replace(/^vl_api_(.+)_t$/, "$1");
const isOptions = (item: unknown): item is Options => typeof item === "object" && !Array.isArray(item);

function fieldsOf(items: (z.infer<typeof field> | Options)[]): FieldDefinition[] {
  return items
    .filter((item): item is z.infer<typeof field> => Array.isArray(item))
    .map(([type, name, ...rest]) => ({
      name,
      type: bare(type),
      length: rest.findLast((item): item is string | number => !isOptions(item)),
      fallback: rest.find(isOptions)?.default,
    }));
}

/** `origin` names the source in errors, and the module where the document does not. */
export function parseModule(json: unknown, origin: string): ApiModule {
  const parsed = document.safeParse(json);
  if (!parsed.success) throw new Error(`${origin} is not a VPP API document:\n${z.prettifyError(parsed.error)}`);
  const { data } = parsed;
  const definitions: Definition[] = [
    ...[...data.enums, ...data.enumflags].map(([name, ...items]) => ({
      kind: "enum" as const,
      name,
      type: items.find(isOptions)?.enumtype ?? "u32",
      members: items.flatMap((item): [string, number][] => (Array.isArray(item) ? [[item[0], item[1]]] : [])),
    })),
    ...Object.entries(data.aliases).map(([name, { type, length }]) => ({
      kind: "alias" as const,
      name,
      target: { name, type: bare(type), length },
    })),
    ...data.unions.map(([name, ...items]) => ({ kind: "union" as const, name, fields: fieldsOf(items) })),
    ...data.types.map(([name, ...items]) => ({ kind: "struct" as const, name, fields: fieldsOf(items) })),
  ];
  const messages = data.messages.map(([name, ...items]) => {
    const crc = items.find(isOptions)?.crc;
    if (!crc) throw new Error(`${origin}: message ${name} has no CRC`);
    const fields = fieldsOf(items).filter((each) => each.name !== "_vl_msg_id");
    return { name, crc: crc.slice(2).padStart(8, "0"), fields };
  });
  return {
    name: data.module ?? origin.replace(/^.*\/|\.api\.json$/g, ""),
    definitions: new Map(definitions.map((definition) => [definition.name, definition])),
    messages,
    services: data.services,
  };
}

/** A config is put together from layers: the cluster's facts, the environment, the file, and its overrides. */
export type Mapping = Record<string, unknown>;

export const isMapping = (value: unknown): value is Mapping =>
  typeof value === "object" && value !== null && !Array.isArray(value);

/** Returns the value of a key, in whatever case that is written. */
export function valueOf(mapping: unknown, key: string): unknown {
  const entries = isMapping(mapping) ? Object.entries(mapping) : [];
  return entries.find(([written]) => written.toLowerCase() === key.toLowerCase())?.[1] ?? undefined;
}

/** The upper layer's keys win, in whatever case they are written. Mappings are merged, and a list is replaced whole. */
export function overlay(under: unknown, over: unknown): unknown {
  if (!isMapping(under) || !isMapping(over)) return over ?? under;
  const written = new Map(Object.keys(over).map((key) => [key.toLowerCase(), key]));
  const merged = Object.entries(under).map(([key, value]) => {
    const theirs = written.get(key.toLowerCase()) ?? key;
    return [theirs, overlay(value, Object.hasOwn(over, theirs) ? over[theirs] : undefined)];
  });
  return { ...over, ...Object.fromEntries(merged) };
}

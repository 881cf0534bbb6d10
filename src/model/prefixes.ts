/** Sets of addresses, written as the fewest prefixes that cover exactly them. */
import { bitsOf, FAMILIES, type Family, familyOf, fromNumber, ofFamily, rangeOf, toNumber } from "./address.ts";

/** Both ends are included. */
export type Span = readonly [first: bigint, last: bigint];

const byFirst = ([a]: Span, [b]: Span): number => (a < b ? -1 : Number(a > b));

/** Sorts the spans, and joins those that touch or overlap. */
export function joinSpans(spans: readonly Span[]): Span[] {
  const joined: [bigint, bigint][] = [];
  for (const [first, last] of spans.toSorted(byFirst)) {
    const previous = joined.at(-1);
    if (!previous || first > previous[1] + 1n) joined.push([first, last]);
    else if (last > previous[1]) previous[1] = last;
  }
  return joined;
}

/** Cuts a span of numbers of `bits` bits into blocks that each have one prefix. Yields their starts and lengths. */
export function* blocksOf([first, last]: Span, bits: number): Iterable<[start: bigint, length: number]> {
  for (let start = first; start <= last; ) {
    let [size, length] = [1n, bits];
    while (length > 0 && (start & size) === 0n && start + 2n * size - 1n <= last) {
      size *= 2n;
      length--;
    }
    yield [start, length];
    start += size;
  }
}

export const prefixesOf = (span: Span, family: Family): string[] =>
  Array.from(blocksOf(span, bitsOf(family)), ([start, length]) => `${fromNumber(start, family)}/${length}`);

export const covering = (addresses: readonly string[]): string[] =>
  FAMILIES.flatMap((family) => {
    const spans = ofFamily(addresses, family)
      .map(toNumber)
      .map((value): Span => [value, value]);
    return joinSpans(spans).flatMap((span) => prefixesOf(span, family));
  });

/** A set of addresses that keeps itself as the fewest prefixes. A change costs the same however many it has. */
export class AddressSet {
  readonly #prefixes = new Set<string>();

  /** The newest comes first, so that a comparison with an earlier list ends at once. */
  get prefixes(): string[] {
    return [...this.#prefixes].reverse();
  }

  /** The address must not be in the set. */
  add(address: string): void {
    const halves = halvesAround(address);
    let { own, other } = halves.next().value as Halves;
    while (this.#prefixes.delete(other)) ({ own, other } = halves.next().value as Halves);
    this.#prefixes.add(own);
  }

  /** The address must be in the set. */
  delete(address: string): void {
    for (const { own, other } of halvesAround(address)) {
      if (this.#prefixes.delete(own)) return;
      this.#prefixes.add(other);
    }
  }
}

interface Halves {
  readonly own: string;
  readonly other: string;
}

/** Yields the prefixes that hold an address, from the longest on, each with the other half of the next. */
function* halvesAround(address: string): Generator<Halves> {
  const [family, value] = [familyOf(address), toNumber(address)];
  for (let length = bitsOf(family), size = 1n; length > 0; length--, size *= 2n) {
    const start = value & -size;
    yield { own: `${fromNumber(start, family)}/${length}`, other: `${fromNumber(start ^ size, family)}/${length}` };
  }
}

/** Returns the fewest prefixes that cover what these do. */
export const merged = (prefixes: readonly string[]): string[] =>
  FAMILIES.flatMap((family) =>
    joinSpans(ofFamily(prefixes, family).map(rangeOf)).flatMap((span) => prefixesOf(span, family)),
  );

/** Returns what says whether any of the prefixes holds an address, at a cost that hardly grows with their number. */
export function holding(prefixes: readonly string[]): (family: Family, address: bigint) => boolean {
  const spansOf = (family: Family): Span[] => joinSpans(ofFamily(prefixes, family).map(rangeOf));
  const spans = { 4: spansOf(4), 6: spansOf(6) };
  return (family, address) => {
    for (let [low, high] = [0, spans[family].length]; low < high; ) {
      const middle = (low + high) >> 1;
      const [first, last] = spans[family][middle] as Span;
      if (address < first) high = middle;
      else if (address > last) low = middle + 1;
      else return true;
    }
    return false;
  };
}

/** Returns what is left of a prefix without the `holes`. */
export function excluding(prefix: string, holes: readonly string[]): string[] {
  const family = familyOf(prefix);
  const [first, last] = rangeOf(prefix);
  const left: Span[] = [];
  let next = first;
  for (const [start, end] of joinSpans(ofFamily(holes, family).map(rangeOf))) {
    if (end < next || start > last) continue;
    left.push([next, start - 1n]);
    next = end + 1n;
  }
  return [...left, [next, last] as const].flatMap((span) => prefixesOf(span, family));
}
